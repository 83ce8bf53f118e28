// Mamba-2 for a token or a few: the convolution, the state's update and its read-out in one dispatch. A workgroup has
// SLICE channels of one head, and a thread keeps one column of their state in registers.

import constants::{GROUPS, HEAD_SIZE, HEADS, OUTPUT_STRIDE, SLICE, STATE_SIZE, THREADS};
import package::lib::loads::together;
import package::lib::mamba::{
    SKIP_GAIN, Tick, Window, convolved, first_b, first_c, group_of, input, save_history, state_index, states, table, tick_of,
    window_of,
};
import package::lib::reduce::{MOST_TEAMS, Thread, team, team_sum, teams};
import package::lib::step::batch;

@group(0) @binding(5) var<storage, read_write> output: array<f32>; // [rows, OUTPUT_STRIDE]

var<workgroup> sh_inputs: array<f32, SLICE>;
var<workgroup> sh_sums: array<array<f32, SLICE>, MOST_TEAMS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, thread: Thread) {
    let span = batch.spans[id.z];
    let head = id.y;
    let first = id.x * SLICE;
    let n = min(thread.index, STATE_SIZE - 1);
    let has_column = thread.index < STATE_SIZE;
    let has_channel = thread.index < SLICE && first + thread.index < HEAD_SIZE;
    let channel = head * HEAD_SIZE + min(first + thread.index % SLICE, HEAD_SIZE - 1);

    var column: array<f32, SLICE>;
    @unroll for (var p = 0u; p < SLICE; p++) {
        column[p] = states[state_index(span.state_in, head, first + p, n)];
    }
    for (var row = 0u; row < span.rows; row++) {
        var windows: array<Window, 3>;
        var tick: Tick;
        var skip_gain: f32;
        if together(row, arrayLength(&input)) {
            windows[0] = window_of(span, row, first_b(group_of(head)) + n);
            windows[1] = window_of(span, row, first_c(group_of(head)) + n);
            windows[2] = window_of(span, row, channel);
            skip_gain = table[SKIP_GAIN + head];
            tick = tick_of(span.first_row + row, head);
        }
        let b = convolved(windows[0]) * tick.size;
        let c = select(0.0, convolved(windows[1]), has_column);
        let x = convolved(windows[2]);
        if thread.index < SLICE {
            sh_inputs[thread.index] = x;
        }
        workgroupBarrier();
        @unroll for (var p = 0u; p < SLICE; p++) {
            column[p] = select(tick.decay * column[p], 0.0, span.position + row == 0) + sh_inputs[p] * b;
            sh_sums[team(thread)][p] = team_sum(column[p] * c);
        }
        workgroupBarrier();
        if has_channel {
            var sum = skip_gain * x;
            for (var other = 0u; other < teams(thread); other++) {
                sum += sh_sums[other][thread.index];
            }
            output[(span.first_row + row) * OUTPUT_STRIDE + channel] = sum;
        }
    }

    @unroll for (var p = 0u; p < SLICE; p++) {
        if has_column && first + p < HEAD_SIZE {
            states[state_index(span.state_out, head, first + p, n)] = column[p];
        }
    }
    if has_channel {
        save_history(span, channel);
    }
    if has_column && first == 0 && head % (HEADS / GROUPS) == 0 {
        save_history(span, first_b(group_of(head)) + n);
        save_history(span, first_c(group_of(head)) + n);
    }
}
