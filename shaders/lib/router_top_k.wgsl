// The top-k of a router. Every class counts the classes that beat it, which takes no rounds of barriers.

import constants::CLASSES;

// In whole quads, so that the variables after it stay aligned.
const PADDED_CLASSES = (CLASSES + 3) / 4 * 4;

var<workgroup> sh_merits: array<f32, PADDED_CLASSES>;

// 0 for the best. Ties go to the lower number. With constant bounds a driver would write the loops out, and fetching
// that much code takes four times as long as running them.
fn rank(own: u32) -> u32 {
    let merit = sh_merits[own];
    var ahead = 0u;
    for (var earlier = 0u; earlier < own; earlier++) {
        ahead += u32(sh_merits[earlier] >= merit);
    }
    for (var later = own + 1; later < CLASSES; later++) {
        ahead += u32(sh_merits[later] > merit);
    }
    return ahead;
}
