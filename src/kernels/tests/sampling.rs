//! Sampling, against transformers' processors in their order.

use std::collections::BTreeSet;

use pollster::block_on;

use super::harness::{new_workspace, run, tensor, with_folded_grids, write_rows};
use crate::gpu::{Caps, Plan};
use crate::kernels::{
    self, Bucket, DynamicDims, LogprobRequest, LogprobResult, MAX_SPANS, PlanConfig, Precision, Recorder, SampleParams,
    Sampler, Step, TOKEN_NONE, TOKEN_PLACEHOLDER, Tensor, Workspace,
};
use crate::testing::{Random, gpu, paths_without_products};

/// The vocabulary is no multiple of 4, and takes more than one workgroup.
const VOCABULARY: usize = 1101;
/// The likeliest tokens, best first.
const CONTENDERS: [usize; 16] = [700, 1100, 0, 63, 64, 1023, 1024, 5, 6, 7, 311, 1099, 512, 90, 801, 402];

const PLAIN: SampleParams = SampleParams {
    output: 0,
    score_row: 0,
    sequence_slot: 0,
    table_row: 0,
    position: 0,
    drafts_before: 0,
    seed: [0, 0],
    temperature: 1.0,
    top_k: 0,
    top_p: 1.0,
    min_p: 0.0,
    repetition_penalty: 1.0,
    presence_penalty: 0.0,
    frequency_penalty: 0.0,
    flags: 0,
};
const GREEDY: SampleParams = SampleParams { temperature: 0.0, ..PLAIN };

struct Rig {
    path: &'static str,
    workspace: Workspace,
    logits: Tensor,
    sampler: Sampler,
    plan: Plan<DynamicDims>,
}

impl Rig {
    fn on_every_path() -> impl Iterator<Item = Self> {
        paths_without_products().into_iter().map(|(path, caps)| Self::new(path, caps))
    }

    fn new(path: &'static str, caps: Caps) -> Self {
        let mut workspace = new_workspace(1);
        let logits = tensor("logits", VOCABULARY as u32);
        let sampler = Sampler::new(gpu(), MAX_SPANS, MAX_SPANS, VOCABULARY as u32).unwrap();
        let mut recorder = Recorder::new(&mut workspace, PlanConfig::new(caps, Precision::Fast, Bucket::Large));
        kernels::sample(&mut recorder, &logits, &sampler).unwrap();
        Self { plan: recorder.compile().unwrap(), path, workspace, logits, sampler }
    }

    fn step(&self, logits: &[Vec<f32>], draws: &[SampleParams]) -> Vec<u32> {
        write_rows(&self.logits, logits);
        let in_slots = draws.iter().zip(0..).map(|(draw, slot)| SampleParams {
            score_row: slot,
            table_row: draw.sequence_slot,
            ..*draw
        });
        self.workspace.write_step(&Step { samples: in_slots.collect(), ..Step::default() });
        run(&self.plan, DynamicDims::of_rows(draws.len()));
        block_on(gpu().read(&self.sampler.sampled_tokens, draws.len())).unwrap()
    }

    /// Takes any number of samples from the same logits. Each gets an output and a sequence slot of its own.
    fn draw(&self, logits: &[f32], draws: impl IntoIterator<Item = SampleParams>) -> Vec<u32> {
        let places = (0..MAX_SPANS as u32).cycle();
        let draws: Vec<SampleParams> = draws
            .into_iter()
            .zip(places)
            .map(|(draw, sequence_slot)| SampleParams { output: sequence_slot, sequence_slot, ..draw })
            .collect();
        draws.chunks(MAX_SPANS).flat_map(|draws| self.step(&vec![logits.to_vec(); draws.len()], draws)).collect()
    }
}

/// All logits are below zero, so that the padding would win if it ran. The tail has about a tenth of the mass.
fn logits() -> Vec<f32> {
    let mut logits: Vec<f32> = Random::new(6).values(VOCABULARY, 1.0).iter().map(|value| value - 9.0).collect();
    for (rank, token) in CONTENDERS.into_iter().enumerate() {
        logits[token] = -2.0 - 0.07 * rank as f32;
    }
    logits
}

fn seeded(draw: SampleParams, count: u32) -> impl Iterator<Item = SampleParams> {
    (0..count).map(move |seed| SampleParams { seed: [seed, 0], ..draw })
}

/// Returns the tokens that pass the filters, with their probabilities, likeliest first.
fn twin(logits: &[f32], draw: SampleParams) -> Vec<(u32, f64)> {
    let mut kept: Vec<(u32, f64)> = (0..).zip(logits.iter().map(|it| f64::from(it / draw.temperature).exp())).collect();
    let mass = |kept: &[(u32, f64)]| kept.iter().map(|(_, weight)| weight).sum::<f64>();
    kept.sort_by(|one, other| other.1.total_cmp(&one.1));
    if draw.top_k > 0 {
        kept.truncate(draw.top_k as usize);
    }
    let goal = f64::from(draw.top_p) * mass(&kept);
    kept.truncate((1..kept.len()).find(|count| mass(&kept[..*count]) >= goal).unwrap_or(kept.len()));
    let least = f64::from(draw.min_p) * kept[0].1;
    kept.retain(|(_, weight)| *weight >= least);
    let total = mass(&kept);
    kept.into_iter().map(|(token, weight)| (token, weight / total)).collect()
}

#[test]
fn greedy_takes_the_lowest_of_the_best_tokens() {
    let with_best = |tokens: &[usize]| {
        let mut logits = logits();
        tokens.iter().for_each(|token| logits[*token] = -1.0);
        logits
    };
    let rows = [&[1100][..], &[1030, 70, 900], &[10, 9], &[0, 1100]].map(with_best);
    let draws = [(3, 1), (0, 0), (1, 3), (2, 2)].map(|(output, sequence_slot)| SampleParams {
        output,
        sequence_slot,
        ..GREEDY
    });
    for rig in Rig::on_every_path() {
        assert_eq!(rig.step(&rows, &draws), [0, 1100, 70, 9], "{}", rig.path);
        let recent: Vec<u32> = block_on(gpu().read(&rig.sampler.recent_tokens, Sampler::recent_index(4, 0))).unwrap();
        assert_eq!(
            [0, 1, 2, 3].map(|sequence_slot| recent[Sampler::recent_index(sequence_slot, 0)]),
            [1100, 0, 9, 70],
            "{}",
            rig.path
        );
    }
}

#[test]
fn filters_keep_exactly_their_tokens() {
    const DRAWS: u32 = 256;
    let cases = [
        (SampleParams { top_k: 7, ..PLAIN }, 7),
        (SampleParams { top_p: 0.5, ..PLAIN }, 7),
        (SampleParams { min_p: 0.6, ..PLAIN }, 8),
        (SampleParams { top_p: 0.0, ..PLAIN }, 1),
        (SampleParams { min_p: 1.0, ..PLAIN }, 1),
        (SampleParams { top_k: 5000, min_p: 0.8, ..PLAIN }, 4),
        // In each of these, the other order would keep another number.
        (SampleParams { top_k: 10, top_p: 0.6, ..PLAIN }, 6),
        (SampleParams { top_p: 0.5, min_p: 0.6, ..PLAIN }, 7),
        (SampleParams { temperature: 0.5, top_p: 0.5, ..PLAIN }, 5),
        (SampleParams { temperature: 0.5, top_k: 12, top_p: 0.9, min_p: 0.45, ..PLAIN }, 6),
    ];
    let logits = logits();
    for rig in Rig::on_every_path() {
        for (draw, count) in cases {
            let kept = twin(&logits, draw);
            assert_eq!(kept.len(), count, "{draw:?}");
            assert!(kept[count - 1].1 * f64::from(DRAWS) > 20.0, "too few draws to be sure of seeing every token");
            let found: BTreeSet<u32> = rig.draw(&logits, seeded(draw, DRAWS)).into_iter().collect();
            assert_eq!(found, kept.iter().map(|(token, _)| *token).collect(), "{}: {draw:?}", rig.path);
        }
    }
}

#[test]
fn draws_follow_the_softmax_over_seeds_and_over_positions() {
    const DRAWS: u32 = 4096;
    /// With 16 degrees of freedom or fewer, chance exceeds this at most once in 1,000 times.
    const CHI_SQUARE_LIMIT: f64 = 39.25;
    type Vary = fn(u32) -> SampleParams;
    let cases: [Vary; 3] = [
        |count| SampleParams { seed: [count, 0], temperature: 1.2, ..PLAIN },
        |count| SampleParams { position: count, temperature: 0.8, ..PLAIN },
        |count| SampleParams { seed: [7, count], temperature: 0.5, top_k: 16, ..PLAIN },
    ];
    let logits = logits();
    let bin = |token: u32| CONTENDERS.iter().position(|it| *it == token as usize).unwrap_or(CONTENDERS.len());
    // One path will do, since a seed draws the same token on all of them.
    let rig = Rig::new("the device's own", gpu().caps());
    for case in cases {
        let [mut found, mut expected] = [[0.0; CONTENDERS.len() + 1]; 2];
        for token in rig.draw(&logits, (0..DRAWS).map(case)) {
            found[bin(token)] += 1.0;
        }
        for (token, probability) in twin(&logits, case(0)) {
            expected[bin(token)] += probability * f64::from(DRAWS);
        }
        let terms = found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2) / expected.max(1e-9));
        let chi_square: f64 = terms.sum();
        assert!(chi_square < CHI_SQUARE_LIMIT, "{}: {chi_square} for {:?}", rig.path, case(1));
    }
}

#[test]
fn a_seed_draws_the_same_token_in_any_batch_and_on_any_path() {
    let logits = logits();
    let draws: Vec<SampleParams> =
        seeded(PLAIN, 12).chain(seeded(SampleParams { top_k: 9, top_p: 0.8, ..PLAIN }, 12)).collect();
    let rig = Rig::new("alone", gpu().caps());
    let alone: Vec<u32> = draws.iter().map(|draw| rig.draw(&logits, [*draw])[0]).collect();
    assert!(alone.iter().collect::<BTreeSet<_>>().len() > 4);
    for rig in Rig::on_every_path() {
        assert_eq!(rig.draw(&logits, draws.clone()), alone, "{}", rig.path);
        let reversed = rig.draw(&logits, draws.iter().rev().copied());
        assert!(reversed.iter().rev().eq(&alone), "{}", rig.path);
    }
}

/// A sample that needs its probabilities always finds the filters' threshold first.
#[test]
fn trying_tokens_gives_what_the_threshold_gives() {
    let filters = [(0, 0.95, 0.0), (0, 0.4, 0.0), (0, 0.05, 0.0), (40, 1.0, 0.0), (3, 1.0, 0.0), (0, 0.9, 0.002)];
    let (logits, rig) = (logits(), Rig::new("the device's own", gpu().caps()));
    for (top_k, top_p, min_p) in filters {
        let draw = SampleParams { temperature: 2.0, top_k, top_p, min_p, ..PLAIN };
        let [tried, searched] =
            [0, SampleParams::WEIGHED].map(|flags| rig.draw(&logits, seeded(SampleParams { flags, ..draw }, 100)));
        assert_eq!(tried, searched, "{draw:?}");
    }
}

#[test]
fn penalties_count_the_prompt_the_reply_and_each_new_draw() {
    // No two scores tie with these, so rounding decides nothing.
    let draws = [
        SampleParams { repetition_penalty: 1.303, ..GREEDY },
        SampleParams { presence_penalty: 0.453, ..GREEDY },
        SampleParams { frequency_penalty: 0.163, ..GREEDY },
        SampleParams { repetition_penalty: 1.11, presence_penalty: -0.1, frequency_penalty: 0.237, ..GREEDY },
    ];
    // The repetition penalty treats the two signs differently.
    let signed = [0.0, 4.0].map(|shift| logits().iter().map(|logit| logit + shift).collect::<Vec<f32>>());
    let prompt = [700, 63, 63];
    for rig in Rig::on_every_path() {
        for (sequence_slot, (draw, logits)) in
            (0..).zip(draws.iter().flat_map(|draw| signed.iter().map(move |it| (draw, it))))
        {
            let mut reply = vec![1100, 1100, 64];
            rig.sampler.init_penalties(gpu(), sequence_slot, &prompt, &reply);
            for _ in 0..10 {
                let score = |token: &u32| {
                    let (logit, count) = (logits[*token as usize], reply.iter().filter(|it| *it == token).count());
                    let factor = if count > 0 || prompt.contains(token) { draw.repetition_penalty } else { 1.0 };
                    let logit = if logit < 0.0 { logit * factor } else { logit / factor };
                    logit - draw.presence_penalty * f32::from(count > 0) - draw.frequency_penalty * count as f32
                };
                let best = (0..VOCABULARY as u32).max_by(|one, other| score(one).total_cmp(&score(other))).unwrap();
                let found = rig.step(std::slice::from_ref(logits), &[SampleParams { sequence_slot, ..*draw }]);
                assert_eq!(found, [best], "{}: {draw:?} after {reply:?}", rig.path);
                reply.push(best);
            }
        }
    }
}

#[test]
fn logits_that_are_all_nan_draw_no_token() {
    let draws = [GREEDY, PLAIN, SampleParams { top_k: 3, top_p: 0.5, min_p: 0.1, presence_penalty: 1.0, ..PLAIN }];
    for rig in Rig::on_every_path() {
        assert_eq!(rig.draw(&[f32::NAN; VOCABULARY], draws), [TOKEN_NONE; 3], "{}", rig.path);
    }
}

#[test]
fn biases_and_masks_apply_to_the_draws_that_ask_for_them() {
    let flagged = [0, SampleParams::BIASED, SampleParams::MASKED, SampleParams::BIASED | SampleParams::MASKED]
        .map(|flags| SampleParams { flags, ..GREEDY });
    let mut mask = vec![0; 33];
    [5, 33, 1024].into_iter().for_each(|token| mask[token / 32] |= 1 << (token % 32));
    for rig in Rig::on_every_path() {
        for sequence_slot in 0..MAX_SPANS as u32 {
            rig.sampler.set_logit_bias(gpu(), sequence_slot, &[(700, -100.0), (5, 0.2)]);
            rig.sampler.set_mask(gpu(), sequence_slot, mask.clone());
        }
        assert_eq!(rig.draw(&logits(), flagged), [700, 1100, 1024, 5], "{}", rig.path);
        let hot = SampleParams { flags: SampleParams::MASKED, temperature: 50.0, top_k: 20, ..PLAIN };
        let found: BTreeSet<u32> = rig.draw(&logits(), seeded(hot, 64)).into_iter().collect();
        assert_eq!(found, [5, 33, 1024].into(), "{}", rig.path);
    }
}

#[test]
fn log_probabilities_are_the_log_softmax_of_the_raw_logits() {
    let logits = logits();
    let total = logits.iter().map(|logit| f64::from(*logit).exp()).sum::<f64>().ln();
    let is_right = |token: u32, found: f32| (f64::from(logits[token as usize] - found) - total).abs() < 1e-4;
    for (path, caps) in paths_without_products() {
        let mut rig = Rig::new(path, caps);
        rig.draw(&logits, [GREEDY, SampleParams { repetition_penalty: 2.0, ..GREEDY }]);
        let inquiries = [(17, 16), (TOKEN_PLACEHOLDER, 0)].map(|(token, alternatives)| LogprobRequest {
            output: 1,
            token,
            sample: 1,
            top_logprobs: alternatives,
        });
        rig.sampler.request_logprobs(gpu(), &inquiries);
        let mut recorder = Recorder::new(&mut rig.workspace, PlanConfig::new(caps, Precision::Fast, Bucket::Large));
        kernels::logprobs(&mut recorder, &rig.logits, &rig.sampler).unwrap();
        run(&recorder.compile().unwrap(), DynamicDims::of_rows(2));
        let answers: Vec<LogprobResult> = block_on(gpu().read(&rig.sampler.logprob_results, 2)).unwrap();
        assert!(is_right(17, answers[0].chosen) && is_right(700, answers[1].chosen), "{path}: {answers:?}");
        assert_eq!(answers[0].tokens[..16], CONTENDERS.map(|token| token as u32), "{path}");
        assert!((0..16).all(|rank| is_right(answers[0].tokens[rank], answers[0].logprobs[rank])), "{path}");
    }
}

#[test]
fn folded_grids_give_the_same_results() {
    with_folded_grids(greedy_takes_the_lowest_of_the_best_tokens);
}
