//! Drafts and slow grammar masks in a large batch.

use super::*;

const LIMITS: Limits =
    Limits { sequences: 100, pages: 400, context: 4096, outputs: MAX_ROWS, recurrent: true, windows: false };

#[test]
fn a_large_batch_verifies_drafts_while_a_prompt_is_read() {
    let block = DraftMethod::Block { rows: 16, mask: 0 };
    for (method, sequences) in [(DraftMethod::AutoregressiveHead, 99), (block, 40), (DraftMethod::DraftModel, 40)] {
        let (mut simulation, mut random) = (Simulation::new(LIMITS), Random::new(0));
        simulation.speculate(Some(method), Some(3));
        let mut request = |length| Request::generate(Prompt::Ids(random.tokens(length, VOCABULARY)), 60);
        for _ in 0..sequences {
            simulation.submit(request(3));
        }
        simulation.turn(MAX_ROWS, 1);
        let long = simulation.submit(request(1000));
        let drafted_before = simulation.scheduler.drafted;
        for _ in 0..12 {
            simulation.turn(100, 1);
        }
        // The prompt has had every other step.
        let computed = simulation.scheduler.running.last().unwrap().cache.num_computed_tokens;
        assert!((500..1000).contains(&computed) && simulation.events_of(long).is_empty(), "{method:?}: {computed}");
        assert!(simulation.scheduler.drafted - drafted_before >= 3 * sequences, "{method:?}");
        simulation.finish(MAX_ROWS);
        simulation.check_outcome();
    }
}

#[test]
fn a_sequence_with_slow_masks_does_not_hold_the_others_up() {
    let mut simulation = Simulation::new(LIMITS);
    let request = Request::generate(Prompt::Ids(vec![1]), 30);
    let masked = simulation.submit(Request { grammar: Some(Arc::new(Chain(0))), ..request.clone() });
    let free = simulation.submit(request);
    simulation.has_slow_masks = true;
    simulation.turn(MAX_ROWS, 1);

    // From here on, no mask arrives until its job is run by hand.
    type Job = Box<dyn FnOnce() + Send>;
    thread_local!(static JOBS: std::cell::RefCell<Vec<Job>> = Default::default());
    simulation.scheduler.spawn_masks = |job| JOBS.with_borrow_mut(|jobs| jobs.push(job));
    for _ in 0..20 {
        simulation.turn(MAX_ROWS, 1);
    }
    assert_eq!([masked, free].map(|id| simulation.events_of(id).len()), [1, 21]);
    simulation.scheduler.spawn_masks = |job| job();
    for job in JOBS.take() {
        job();
    }
    simulation.finish(MAX_ROWS);
    simulation.check_outcome();
}
