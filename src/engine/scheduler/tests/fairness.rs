//! No stream of later requests keeps an earlier one from finishing.

use super::*;

const LONG: usize = 1000;
const SHORT: usize = 100;

/// Keeps eight short requests open beside a long one, and returns how many of them finish before it does.
fn overtakers(limits: Limits, chunk: usize, shared: usize, prompt_logprobs: bool) -> usize {
    let (mut simulation, mut random) = (Simulation::new(limits), Random::new(0));
    let start = random.tokens(shared, VOCABULARY);
    let mut request = |length: usize| {
        let ids = [start.clone(), random.tokens(length - shared, VOCABULARY)].concat();
        Request { prompt_logprobs, ..Request::generate(Prompt::Ids(ids), 1) }
    };
    let mut long = None;
    let mut finished = 0;
    while finished < 400 {
        while simulation.requests.len() < finished + 8 + usize::from(long.is_some()) {
            simulation.submit(request(SHORT));
        }
        let long = *long.get_or_insert_with(|| simulation.submit(request(LONG)));
        simulation.turn(chunk, 1);
        for (id, event) in simulation.events.drain(..) {
            if matches!(event, Event::Finished { .. }) {
                if id == long {
                    return finished;
                }
                finished += 1;
            }
        }
    }
    finished
}

#[test]
fn a_long_prompt_ages_and_does_not_starve() {
    // The cases have plenty of room, few slots, and so few pages that the long prompt needs nearly all of them.
    for (sequences, pages) in [(16, 200), (3, 200), (16, 36)] {
        for (chunk, shared, prompt_logprobs) in [(64, 0, false), (MAX_ROWS, 0, false), (7, 70, false), (64, 0, true)] {
            for recurrent in [false, true] {
                let limits = Limits { sequences, pages, context: 1024, outputs: 16, recurrent, windows: false };
                let count = overtakers(limits, chunk, shared, prompt_logprobs);
                // Eight came before it, and later ones get about as many rows as it does.
                assert!(count <= 8 + 3 * LONG / SHORT, "{count} went first with {limits:?}, chunks of {chunk}");
            }
        }
    }
}

#[test]
fn a_few_sequences_beyond_a_bucket_take_turns() {
    for (sequences, expected_rows) in [(3, 3), (9, 8), (16, 16), (17, 16), (19, 16), (20, 20), (153, 128), (154, 154)] {
        for recurrent in [false, true] {
            let limits =
                Limits { sequences, pages: 4 * sequences, context: 128, outputs: MAX_ROWS, recurrent, windows: true };
            let mut simulation = Simulation::starting_with(limits, limits.config().limit());
            let mut random = Random::new(0);
            for number in 0..sequences {
                let mut request = Request::generate(Prompt::Ids(random.tokens(2, VOCABULARY)), 60);
                request.grammar = (recurrent && number == 1).then(|| Arc::new(Chain(2)) as _);
                simulation.submit(request);
            }
            for _ in 0..40 {
                simulation.turn(MAX_ROWS, 1);
            }
            let lengths: Vec<usize> = (0..sequences as u64).map(|id| simulation.text(RequestId(id)).len()).collect();
            if !recurrent {
                let (shortest, longest) = (lengths.iter().min().unwrap(), lengths.iter().max().unwrap());
                assert!(longest - shortest <= 1, "{lengths:?}");
                // Two tokens of each are its prompt, and the first step gave each one more.
                assert_eq!(lengths.iter().sum::<usize>(), 3 * sequences + 39 * expected_rows);
            }
            simulation.finish(MAX_ROWS);
            simulation.check_outcome();
        }
    }
}
