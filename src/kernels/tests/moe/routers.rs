//! Which experts the routers choose, and with what weights.

use crate::gpu::Caps;
use crate::kernels::tests::harness::*;
use crate::kernels::tests::moe::top_k_ids::Assignment;
use crate::kernels::{
    self, Bucket, DynamicDims, Format, Matrix, MlpRouterBuffers, MlpRouterSpec, MlpRouterWeights, PlanConfig,
    Precision, Recorder, RouterSpec, Routing, ScoringFunc, Tensor, Workspace,
};
use crate::testing::{Random, gpu, paths_without_products, widened};
use crate::weights::quantise;

const ROWS: usize = 16;

/// A row's experts, the best first, with their weights.
type Chosen = Vec<(usize, f64)>;

fn assert_routes(
    workspace: &mut Workspace,
    (path, caps): (&str, Caps),
    inputs: &[Vec<f32>],
    expected: &[Chosen],
    route: impl Fn(&mut Recorder, &Tensor) -> Routing,
) {
    let mut recorder = Recorder::new(workspace, PlanConfig::new(caps, Precision::Fast, Bucket::of(ROWS as u32)));
    let input = tensor("input", inputs[0].len() as u32);
    write_rows(&input, inputs);
    let routing = route(&mut recorder, &input);
    run(&recorder.compile().unwrap(), DynamicDims::of_rows(ROWS));
    let assignments: Vec<Assignment> =
        pollster::block_on(gpu().read(&routing.top_k_ids, ROWS * expected[0].len())).unwrap();
    for (row, (found, expected)) in assignments.chunks(expected[0].len()).zip(expected).enumerate() {
        let (experts, weights): (Vec<_>, Vec<_>) = found.iter().map(|it| (it.expert as usize, it.weight)).unzip();
        let (expected_experts, expected_weights): (Vec<_>, Vec<_>) = expected.iter().copied().unzip();
        assert_eq!(experts, expected_experts, "{path}: row {row}");
        assert_close(&[weights], &[expected_weights], F32_LIMIT, &format!("{path}: the weights of row {row}"));
    }
}

const GROUPED: RouterSpec = RouterSpec {
    scoring_func: ScoringFunc::Sigmoid,
    experts: 12,
    top_k: 3,
    groups: 4,
    kept_groups: 2,
    renormalise: false,
    scale: 2.5,
};
const UNGROUPED: RouterSpec =
    RouterSpec { experts: 300, top_k: 22, groups: 1, kept_groups: 1, renormalise: true, ..GROUPED };

fn check_linear(rule: RouterSpec, logits: &[Vec<f32>], bias: Option<&[f32]>) {
    let [experts, chosen, groups, kept_groups] =
        [rule.experts, rule.top_k, rule.groups, rule.kept_groups].map(|count| count as usize);
    let twin = |logits: &Vec<f32>| {
        let scores: Vec<f64> = match rule.scoring_func {
            ScoringFunc::Sigmoid => widened(logits).into_iter().map(sigmoid).collect(),
            ScoringFunc::Softmax => softmax(&widened(logits)),
        };
        let (mut biased_scores, size) =
            (bias.map_or_else(|| scores.clone(), |bias| plus(&scores, bias)), experts / groups);
        let counted = if bias.is_some() { 2 } else { 1 };
        let worth = |group: &[f64]| best(group, counted).into_iter().map(|place| group[place]).sum();
        for dropped in &best(&biased_scores.chunks(size).map(worth).collect::<Vec<_>>(), groups)[kept_groups..] {
            biased_scores[dropped * size..][..size].fill(f64::NEG_INFINITY);
        }
        let experts = best(&biased_scores, chosen);
        let total = if rule.renormalise { experts.iter().map(|expert| scores[*expert]).sum() } else { 1.0 };
        experts.into_iter().map(|expert| (expert, scores[expert] / total * f64::from(rule.scale))).collect()
    };
    let (expected, bias): (Vec<Chosen>, _) = (logits.iter().map(twin).collect(), bias.map(vector));
    let route = |recorder: &mut Recorder, input: &Tensor| {
        kernels::router_linear(recorder, input, bias.as_ref(), None, rule).unwrap()
    };
    for path in paths_without_products() {
        assert_routes(&mut new_workspace(1), path, logits, &expected, route);
    }
}

#[test]
fn the_linear_router_chooses_with_its_bias_and_weighs_without() {
    let mut random = Random::new(6);
    for rule in [UNGROUPED, GROUPED, RouterSpec { scoring_func: ScoringFunc::Softmax, ..GROUPED }] {
        let logits = random.rows(ROWS, rule.experts, 3.0);
        check_linear(rule, &logits, Some(&random.values(rule.experts as usize, 0.5)));
    }
}

#[test]
fn an_experts_scale_changes_its_weight_and_not_the_choice() {
    let rule = RouterSpec { scoring_func: ScoringFunc::Softmax, experts: 12, top_k: 3, scale: 1.0, ..UNGROUPED };
    let mut random = Random::new(6);
    // The router passes over a further column.
    let (logits, scales) = (random.rows(ROWS, rule.experts + 1, 3.0), random.values(12, 2.0));
    let twin = |logits: &Vec<f32>| {
        let experts = best(&widened(&logits[..12]), 3);
        let weights = softmax(&experts.iter().map(|expert| logits[*expert].into()).collect::<Vec<_>>());
        experts.into_iter().zip(weights).map(|(expert, weight)| (expert, weight * f64::from(scales[expert]))).collect()
    };
    let (expected, scales): (Vec<Chosen>, _) = (logits.iter().map(twin).collect(), vector(&scales));
    let route = |recorder: &mut Recorder, input: &Tensor| {
        kernels::router_linear(recorder, input, None, Some(&scales), rule).unwrap()
    };
    assert_routes(&mut new_workspace(1), ("the device's own", gpu().caps()), &logits, &expected, route);
}

#[test]
fn without_a_bias_a_group_is_worth_its_best_expert() {
    check_linear(GROUPED, &Random::new(6).rows(ROWS, GROUPED.experts, 3.0), None);
}

#[test]
fn a_softmax_is_over_all_experts_even_if_their_exponentials_overflow() {
    let mut logits = Random::new(6).rows(ROWS, UNGROUPED.experts, 3.0);
    logits.iter_mut().flatten().for_each(|logit| *logit += 200.0);
    check_linear(RouterSpec { scoring_func: ScoringFunc::Softmax, renormalise: false, ..UNGROUPED }, &logits, None);
}

/// With every biased score below zero, an expert whose group is dropped must still lose.
#[test]
fn tied_groups_and_experts_go_to_the_lower_number_even_below_zero() {
    let mut random = Random::new(7);
    let logits: Vec<Vec<f32>> = (0..ROWS).map(|_| (0..12).map(|_| random.pick(&[-1.0, 0.3, 2.0])).collect()).collect();
    check_linear(GROUPED, &logits, Some(&[-2.0; 12]));
}

/// `layers` is both hidden layers and the output, one below the other.
fn mlp_twin(layers: &[f32], weights: &MlpRouterWeights, rule: MlpRouterSpec, state: &[f64]) -> Chosen {
    let mut rows = layers.chunks(state.len());
    let mut hidden = rms_norm(state, &weights.norm_weight, rule.epsilon);
    for bias in &weights.hidden_biases {
        let sums: Vec<f64> = rows.by_ref().take(bias.len()).map(|row| dot(row, &hidden)).collect();
        hidden = plus(&sums, bias).into_iter().map(exact_gelu).collect();
    }
    let chances = softmax(&rows.map(|row| dot(row, &hidden)).collect::<Vec<_>>());
    let chosen = best(&plus(&chances, &weights.balancing_bias), rule.top_k as usize);
    chosen.into_iter().map(|class| (class, chances[class])).collect()
}

/// Every biased score is below zero. The first two classes always tie, and they and the last one often win.
fn mlp_weights(random: &mut Random, rule: MlpRouterSpec) -> (Vec<f32>, MlpRouterWeights) {
    let (width, classes) = (rule.width as usize, rule.logits as usize);
    let mut layers = random.values((2 * width + classes) * width, (6.0 / width as f32).sqrt());
    layers[2 * width * width..][..2 * width].fill(0.0);
    let mut balancing_bias = vec![-2.0; classes];
    [0, 1, classes - 1].into_iter().for_each(|class| balancing_bias[class] = -1.8);
    let weights = MlpRouterWeights {
        norm_weight: random.values(width, 2.0),
        state_scale: random.values(width, 1.0),
        hidden_biases: [(); 2].map(|()| random.values(width, 0.5)),
        balancing_bias,
    };
    (layers, weights)
}

/// Routes through two blocks, of which the second remembers the first. Returns the best class of each row in each.
fn check_mlp(experts: u32, classes: u32, chosen: u32, width: u32) -> Vec<usize> {
    let mut random = Random::new(8);
    let mut states = vec![vec![0.0; width as usize]; ROWS];
    let blocks = [false, true].map(|adds_previous_state| {
        let rule = MlpRouterSpec { experts, logits: classes, top_k: chosen, width, epsilon: 0.05, adds_previous_state };
        let ((layers, weights), inputs) = (mlp_weights(&mut random, rule), random.rows(ROWS, width, 1.0));
        for (state, input) in states.iter_mut().zip(&inputs) {
            let remembered = state.iter().zip(&weights.state_scale).map(|(state, gain)| state * f64::from(*gain));
            *state = plus(&remembered.collect::<Vec<_>>(), input);
        }
        let expected: Vec<Chosen> = states.iter().map(|state| mlp_twin(&layers, &weights, rule, state)).collect();
        let matrix = Matrix::allocate(gpu(), "a router", Format::F32, 2 * width + classes, width).unwrap();
        matrix.write_rows(gpu(), 0, &quantise(Format::F32, width, &layers));
        (rule, matrix, vector(&weights.table()), inputs, expected)
    });
    let state = &tensor("router state", width);
    // The paths share the state, so a first block finds there what a second one has left.
    let mut workspace = new_workspace(1);
    for path in paths_without_products() {
        for (rule, layers, table, inputs, expected) in &blocks {
            let route = |recorder: &mut Recorder, input: &Tensor| {
                kernels::router_mlp(recorder, input, *rule, MlpRouterBuffers { layers, table, state }).unwrap()
            };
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
