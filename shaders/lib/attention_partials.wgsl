// Joins shares of attention, each of which is over some of a query's keys. In a workgroup of THREADS, a team is
// TEAM_QUADS neighbouring threads, and all teams have shares of the same quads.

import constants::{TEAM_QUADS, THREADS};
import package::lib::attention::{Softmax, output};
import package::lib::int8_output::store_bytes;
import package::lib::quantize::TINY;
import package::lib::math::LOWEST;

struct Share {
    mixed: vec4<f32>, // one quad of the weighted sum of values
    softmax: Softmax,
}

const TEAMS = THREADS / TEAM_QUADS;
const NO_SHARE = Share(vec4(0.0), Softmax(LOWEST, 0.0));

var<workgroup> sh_mixed: array<vec4<f32>, THREADS>;
var<workgroup> sh_softmaxes: array<Softmax, THREADS>;

fn joined(one: Share, other: Share) -> Share {
    let best = max(one.softmax.reference, other.softmax.reference);
    let factors = exp2(vec2(one.softmax.reference, other.softmax.reference) - best);
    let total = one.softmax.total * factors.x + other.softmax.total * factors.y;
    return Share(one.mixed * factors.x + other.mixed * factors.y, Softmax(best, total));
}

// Every thread must call this. No more than the first `teams` have a share. Each thread of the first team writes a quad at
// `place`, if that is `inside` the output: zero, if it had no keys.
fn write_joined(thread: u32, own: Share, teams: u32, place: u32, inside: bool) {
    sh_mixed[thread] = own.mixed;
    sh_softmaxes[thread] = own.softmax;
    workgroupBarrier();
    let writes = thread < TEAM_QUADS && inside;
    var result = vec4(0.0);
    if writes {
        var whole = own;
        for (var other = thread + TEAM_QUADS; other < min(teams, TEAMS) * TEAM_QUADS; other += TEAM_QUADS) {
            whole = joined(whole, Share(sh_mixed[other], sh_softmaxes[other]));
        }
        result = whole.mixed / max(whole.softmax.total, TINY);
        output[place] = result;
    }
    @if(BYTES) store_bytes(thread, place, result, writes);
}
