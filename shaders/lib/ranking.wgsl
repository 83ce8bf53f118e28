// The top-k of a router. Every class counts the classes that beat it, which takes no rounds of barriers.

import constants::CLASSES;

// So many reads are under way at once.
const RIVALS = 16u;

var<workgroup> sh_merits: array<f32, CLASSES>;

// 0 for the best. Ties go to the lower number.
fn rank(own: u32) -> u32 {
    let merit = sh_merits[own];
    var ahead = 0u;
    for (var first = 0u; first < CLASSES; first += RIVALS) {
        @unroll for (var next = 0u; next < RIVALS; next++) {
            let other = first + next;
            let rival = sh_merits[min(other, CLASSES - 1)];
            ahead += u32(other < CLASSES) & u32(select(rival > merit, rival >= merit, other < own));
        }
    }
    return ahead;
}
