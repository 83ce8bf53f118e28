// Sampling as a race: the token whose score plus Gumbel noise is highest has been drawn from the softmax. The noise
// depends only on the seed, the position and the token, and a race among some tokens samples from just those.

import constants::{QUADS, THREADS, VOCABULARY};
import package::lib::math::LOWEST;
import package::lib::random::hash;
import package::lib::step::{Draw, TOKEN_NONE};

// The vocabulary is cut into chunks of one quad for each thread.
const CHUNKS = (QUADS + THREADS - 1) / THREADS;
// In `seen`, this bit says that the prompt has the token, and the others count it in the reply.
const IN_PROMPT = 0x80000000u;

struct Runner {
    mark: f32, // score plus noise
    token: u32,
}

const NOBODY = Runner(LOWEST, TOKEN_NONE);
const UNBEATEN = Runner(-LOWEST, VOCABULARY);

struct Chunk {
    best: f32, // the highest score
    mass: f32, // the sum of e^(score − best)
    winner: Runner,
}

var<workgroup> sh_runners: array<Runner, THREADS>;

fn tokens_of(quad: u32) -> vec4<u32> {
    return 4 * quad + vec4(0u, 1u, 2u, 3u);
}

fn is_penalised(draw: Draw) -> bool {
    return draw.repetition_penalty != 1.0 || draw.presence_penalty != 0.0 || draw.frequency_penalty != 0.0;
}

// Uniform from 0 to 1.
fn chances(draw: Draw, quad: u32) -> vec4<f32> {
    return (vec4<f32>(hash(vec4(quad, draw.position, draw.seed_low, draw.seed_high))) + 0.5) / 4294967296.0;
}

fn gumbel_noise(draw: Draw, quad: u32) -> vec4<f32> {
    let chance = chances(draw, quad);
    // −log(1 − u). Small values make the winners, and there `log` is too coarse.
    let series = chance * (1.0 + chance * (0.5 + chance * (1.0 / 3 + chance * 0.25)));
    return -log(select(-log(max(1.0 - chance, vec4(1e-9))), series, chance < vec4(0.03)));
}

// Ties go to the lower id.
fn faster(one: Runner, other: Runner) -> Runner {
    if other.mark > one.mark || (other.mark == one.mark && other.token < one.token) {
        return other;
    }
    return one;
}

// The fastest token of a quad among those that `ahead` beats.
fn quad_runner_up(ahead: Runner, quad: u32, marks: vec4<f32>) -> Runner {
    var best = NOBODY;
    @unroll for (var lane = 0u; lane < 4; lane++) {
        let runner = Runner(marks[lane], 4 * quad + lane);
        if runner.token < VOCABULARY && faster(ahead, runner).token != runner.token {
            best = faster(best, runner);
        }
    }
    return best;
}

// Tokens that are out of the race have the score LOWEST.
fn quad_winner(draw: Draw, quad: u32, scores: vec4<f32>) -> Runner {
    var marks = scores;
    if draw.temperature > 0.0 {
        marks += gumbel_noise(draw, quad);
    }
    var winner = NOBODY;
    @unroll for (var lane = 0u; lane < 4; lane++) {
        if scores[lane] > LOWEST {
            winner = faster(winner, Runner(marks[lane], 4 * quad + lane));
        }
    }
    return winner;
}

// Every thread must call this, and every thread gets the answer.
fn workgroup_winner(thread: u32, own: Runner) -> Runner {
    sh_runners[thread] = own;
    for (var rivals = THREADS / 4; rivals > 0; rivals /= 4) {
        workgroupBarrier();
        if thread < rivals {
            let first_heat = faster(sh_runners[thread], sh_runners[thread + rivals]);
            let second_heat = faster(sh_runners[thread + 2 * rivals], sh_runners[thread + 3 * rivals]);
            sh_runners[thread] = faster(first_heat, second_heat);
        }
    }
    return workgroupUniformLoad(&sh_runners[0]);
}
