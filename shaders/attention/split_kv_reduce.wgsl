// Joins the shares that the splits of attention left. A workgroup makes TEAM_QUADS quads of a row, and its teams take
// turns at the splits.

import constants::{HEADS, OUTPUT_HEAD_QUADS, OUTPUT_QUADS, SPLITS, TEAM_QUADS, THREADS, VALUE_QUADS};
import package::lib::attention::{first_key, last_key, share_index, shares, softmaxes};
import package::lib::attention_partials::{NO_SHARE, Share, TEAMS, joined, write_joined};
import package::lib::step::{PAGE_TOKENS, batch};

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = batch.rows[group.y];
    let first_page = first_key(row.position) / PAGE_TOKENS;
    let pages = min(last_key(batch.spans[row.span], row.position) / PAGE_TOKENS + 1 - first_page, SPLITS);
    let row_quad = group.x * TEAM_QUADS + thread % TEAM_QUADS;
    let head = row_quad / OUTPUT_HEAD_QUADS;
    let quad = row_quad % OUTPUT_HEAD_QUADS;
    var own = NO_SHARE;
    if head < HEADS && quad < VALUE_QUADS {
        for (var page = thread / TEAM_QUADS; page < pages; page += TEAMS) {
            let share = share_index(group.y, head, (first_page + page) % SPLITS);
            own = joined(own, Share(shares[share * VALUE_QUADS + quad], softmaxes[share]));
        }
    }
    write_joined(thread, own, pages, group.y * OUTPUT_QUADS + row_quad, row_quad < OUTPUT_QUADS);
}
