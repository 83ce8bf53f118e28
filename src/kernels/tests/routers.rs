//! Which experts the routers choose, and with what weights.

use std::f64::consts::{FRAC_2_SQRT_PI, SQRT_2};

use super::choices::Choice;
use super::harness::*;
use crate::gpu::Caps;
use crate::kernels::{
    Bucket, Extent, MlpRouterWeights, MlpRule, Precision, Recorder, Routing, SigmoidRule, Tensor, Workspace,
};
use crate::testing::{Random, gpu, paths_without_products, widened};

const ROWS: usize = 16;

/// A row's experts, the best first, with their weights.
type Chosen = Vec<(usize, f64)>;

/// The places of the `count` highest merits. Ties go to the lower number.
fn best(merits: &[f64], count: u32) -> Vec<usize> {
    let mut order: Vec<usize> = (0..merits.len()).collect();
    order.sort_by(|one, other| merits[*other].total_cmp(&merits[*one]));
    order[..count as usize].to_vec()
}

fn plus(values: &[f64], bias: &[f32]) -> Vec<f64> {
    values.iter().zip(bias).map(|(value, bias)| value + f64::from(*bias)).collect()
}

fn assert_routes(
    workspace: &mut Workspace,
    (path, caps): (&str, Caps),
    inputs: &[Vec<f32>],
    expected: &[Chosen],
    route: impl Fn(&mut Recorder, &Tensor) -> Routing,
) {
    let mut recorder = Recorder::new(workspace, caps, Precision::Fast, Bucket::of(ROWS as u32));
    let input = recorder.tensor("input", inputs[0].len() as u32).unwrap();
    write_rows(&input, inputs);
    let routing = route(&mut recorder, &input);
    run(&recorder.compile().unwrap(), Extent::of_rows(ROWS));
    let choices: Vec<Choice> = pollster::block_on(gpu().read(&routing.choices, ROWS * expected[0].len())).unwrap();
    for (row, (found, expected)) in choices.chunks(expected[0].len()).zip(expected).enumerate() {
        let (experts, weights): (Vec<_>, Vec<_>) = found.iter().map(|it| (it.expert as usize, it.weight)).unzip();
        let (expected_experts, expected_weights): (Vec<_>, Vec<_>) = expected.iter().copied().unzip();
        assert_eq!(experts, expected_experts, "{path}: row {row}");
        assert_close(&[weights], &[expected_weights], F32_LIMIT, &format!("{path}: the weights of row {row}"));
    }
}

fn check_sigmoid(logits: &[Vec<f32>], bias: &[f32], chosen: u32, [kept_groups, groups]: [u32; 2], renormalise: bool) {
    let rule = SigmoidRule { experts: bias.len() as u32, chosen, groups, kept_groups, renormalise, scale: 2.5 };
    let twin = |logits: &Vec<f32>| {
        let scores: Vec<f64> = widened(logits).into_iter().map(sigmoid).collect();
        let (mut merits, size) = (plus(&scores, bias), bias.len() / groups as usize);
        let worth = |group: &[f64]| best(group, 2).into_iter().map(|place| group[place]).sum();
        for dropped in &best(&merits.chunks(size).map(worth).collect::<Vec<_>>(), groups)[kept_groups as usize..] {
            merits[dropped * size..][..size].fill(f64::NEG_INFINITY);
        }
        let experts = best(&merits, chosen);
        let total = if renormalise { experts.iter().map(|expert| scores[*expert]).sum() } else { 1.0 };
        experts.into_iter().map(|expert| (expert, scores[expert] / total * f64::from(rule.scale))).collect()
    };
    let expected: Vec<Chosen> = logits.iter().map(twin).collect();
    let route = |recorder: &mut Recorder, input: &Tensor| recorder.route_sigmoid(input, &vector(bias), rule).unwrap();
    for path in paths_without_products() {
        assert_routes(&mut Workspace::new(gpu(), 1).unwrap(), path, logits, &expected, route);
    }
}

#[test]
fn the_sigmoid_router_chooses_with_its_bias_and_weighs_without() {
    let mut random = Random::new(6);
    check_sigmoid(&random.rows(ROWS, 300, 3.0), &random.values(300, 0.5), 22, [1, 1], true);
    check_sigmoid(&random.rows(ROWS, 12, 3.0), &random.values(12, 0.5), 3, [2, 4], false);
}

/// With every merit below zero, an expert whose group is dropped must still lose.
#[test]
fn tied_groups_and_experts_go_to_the_lower_number_even_below_zero() {
    let mut random = Random::new(7);
    let logits: Vec<Vec<f32>> = (0..ROWS).map(|_| (0..12).map(|_| random.pick(&[-1.0, 0.3, 2.0])).collect()).collect();
    check_sigmoid(&logits, &[-2.0; 12], 3, [2, 4], false);
}

/// With erf from its series of positive terms.
fn gelu(value: f64) -> f64 {
    let x = value / SQRT_2;
    let terms = (1..400).scan(x, |term, n| Some(std::mem::replace(term, *term * 2.0 * x * x / f64::from(2 * n + 1))));
    value * (1.0 + FRAC_2_SQRT_PI * (-x * x).exp() * terms.sum::<f64>()) / 2.0
}

fn mlp_twin(weights: &MlpRouterWeights, rule: MlpRule, state: &[f64]) -> Chosen {
    let product =
        |matrix: &[f32], input: &[f64]| -> Vec<f64> { matrix.chunks(input.len()).map(|row| dot(row, input)).collect() };
    let mut hidden = rms_norm(state, &weights.norm_gain, rule.epsilon);
    for (matrix, bias) in &weights.hidden {
        hidden = plus(&product(matrix, &hidden), bias).into_iter().map(gelu).collect();
    }
    let odds: Vec<f64> = product(&weights.output, &hidden).into_iter().map(f64::exp).collect();
    let chances: Vec<f64> = odds.iter().map(|own| own / odds.iter().sum::<f64>()).collect();
    best(&plus(&chances, &weights.balance), rule.chosen).into_iter().map(|class| (class, chances[class])).collect()
}

/// Every merit is below zero. The first two classes always tie, and they and the last one often win.
fn mlp_weights(random: &mut Random, rule: MlpRule) -> MlpRouterWeights {
    let (width, classes) = (rule.width as usize, rule.classes as usize);
    let spread = (6.0 / width as f32).sqrt();
    let mut output = random.values(classes * width, spread);
    output[..2 * width].fill(0.0);
    let mut balance = vec![-2.0; classes];
    [0, 1, classes - 1].into_iter().for_each(|class| balance[class] = -1.8);
    MlpRouterWeights {
        norm_gain: random.values(width, 2.0),
        hidden: [(); 2].map(|()| (random.values(width * width, spread), random.values(width, 0.5))),
        output,
        balance,
        memory_gain: random.values(width, 1.0),
    }
}

/// Routes through two blocks, of which the second remembers the first. Returns the best class of each row in each.
fn check_mlp(experts: u32, classes: u32, chosen: u32, width: u32) -> Vec<usize> {
    let mut random = Random::new(8);
    let mut states = vec![vec![0.0; width as usize]; ROWS];
    let blocks = [false, true].map(|remembers| {
        let rule = MlpRule { experts, classes, chosen, width, epsilon: 0.05, remembers };
        let (weights, inputs) = (mlp_weights(&mut random, rule), random.rows(ROWS, width, 1.0));
        for (state, input) in states.iter_mut().zip(&inputs) {
            let remembered = state.iter().zip(&weights.memory_gain).map(|(state, gain)| state * f64::from(*gain));
            *state = plus(&remembered.collect::<Vec<_>>(), input);
        }
        let expected: Vec<Chosen> = states.iter().map(|state| mlp_twin(&weights, rule, state)).collect();
        (rule, vector(&weights.table()), inputs, expected)
    });
    // The paths share a workspace, so a first block finds there what a second one has left.
    let mut workspace = Workspace::new(gpu(), 1).unwrap();
    for path in paths_without_products() {
        for (rule, table, inputs, expected) in &blocks {
            let route = |recorder: &mut Recorder, input: &Tensor| recorder.route_mlp(input, table, *rule).unwrap();
            assert_routes(&mut workspace, path, inputs, expected, route);
        }
    }
    blocks.iter().flat_map(|(.., expected)| expected).map(|chosen| chosen[0].0).collect()
}

#[test]
fn the_mlp_router_can_choose_to_skip_the_experts() {
    let winners = check_mlp(16, 17, 1, 256);
    assert!(winners.contains(&16) && winners.contains(&0), "no row skips, or none has a tie: {winners:?}");
}

#[test]
fn the_mlp_router_ranks_several_choices() {
    let winners = check_mlp(5, 5, 3, 20);
    assert!(winners.contains(&0), "no row has a tie: {winners:?}");
}
