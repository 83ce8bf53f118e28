// The top-k of a router. Every class counts the classes that beat it, which takes no rounds of barriers.

import constants::CLASSES;

var<workgroup> sh_merits: array<f32, CLASSES>;

// 0 for the best. Ties go to the lower number.
fn rank(own: u32) -> u32 {
    var ahead = 0u;
    for (var other = 0u; other < CLASSES; other++) {
        ahead += u32(sh_merits[other] > sh_merits[own] || (sh_merits[other] == sh_merits[own] && other < own));
    }
    return ahead;
}
