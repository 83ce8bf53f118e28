//! The cache takes the memory that is needed, and no more.

use super::*;

const LIMITS: Limits =
    Limits { sequences: 64, pages: 4096, context: 2048, outputs: 64, recurrent: false, windows: false };

fn generate(ids: Vec<u32>, max_tokens: usize) -> Request {
    Request::generate(Prompt::Ids(ids), max_tokens)
}

impl Simulation {
    fn size(&self) -> CacheSize {
        self.scheduler.cache.size()
    }

    /// Runs one prompt of ten pages to its end, and returns how many of its tokens were cached.
    fn run_prompt(&mut self, seed: u64) -> usize {
        let id = self.submit(generate(Random::new(seed).tokens(10 * PAGE_TOKENS, VOCABULARY), 1));
        self.finish(MAX_ROWS);
        self.cached_tokens(id)
    }
}

#[test]
fn a_burst_grows_each_part_once_and_a_shared_prefix_counts_once() {
    for (shared, most_pages) in [(0, 40 * 11 * 3 / 2), (320, 4 * (10 + 40))] {
        let (mut simulation, mut random) = (Simulation::starting_with(LIMITS, SMALLEST_CACHE), Random::new(0));
        let start = random.tokens(shared, VOCABULARY);
        for _ in 0..40 {
            simulation.submit(generate([start.clone(), random.tokens(330 - shared, VOCABULARY)].concat(), 5));
        }
        simulation.finish(MAX_ROWS);
        let (size, occupancy) = (simulation.size(), simulation.scheduler.occupancy());
        assert!(size.pages <= most_pages && occupancy.preemptions == 0, "{size:?}, {occupancy:?}");
        assert!(shared > 0 || occupancy.resizes == 2, "{occupancy:?}");
        assert_eq!([size.slots, size.states, size.table_rows], [64, 4, 1]);
        simulation.check_outcome();
    }
}

#[test]
fn the_cache_grows_for_prefixes_that_were_used_lately_and_not_for_stale_ones() {
    let mut simulation = Simulation::starting_with(LIMITS, SMALLEST_CACHE);
    for seed in 0..6 {
        assert_eq!(simulation.run_prompt(seed), 0);
    }
    assert!((0..6).all(|seed| simulation.run_prompt(seed) > 0));
    let size = simulation.size();
    for seed in 6..60 {
        simulation.scheduler.age_cache();
        simulation.run_prompt(seed);
    }
    assert_eq!(simulation.size(), size);
    assert!(simulation.run_prompt(58) > 0 && simulation.run_prompt(0) == 0);
}

#[test]
fn rings_and_snapshots_are_kept_for_conversations_that_take_turns() {
    let limits = Limits { recurrent: true, windows: true, ..LIMITS };
    let mut simulation = Simulation::starting_with(limits, SMALLEST_CACHE);
    for seed in 0..40 {
        simulation.run_prompt(seed);
    }
    assert_eq!([simulation.size().slots, simulation.size().states], [8, 18]);
    let longer = [Random::new(35).tokens(10 * PAGE_TOKENS, VOCABULARY), vec![1]].concat();
    let id = simulation.submit(generate(longer, 1));
    simulation.finish(MAX_ROWS);
    assert_eq!(simulation.cached_tokens(id), 10 * PAGE_TOKENS);
}

#[test]
fn only_an_idle_cache_that_has_grown_is_given_back() {
    let initial = CacheSize { pages: 12, ..SMALLEST_CACHE };
    let mut simulation = Simulation::starting_with(LIMITS, initial);
    let release = |simulation: &mut Simulation| {
        simulation.scheduler.release_cache();
        simulation.turn(MAX_ROWS, 1);
        simulation.size()
    };
    simulation.run_prompt(0);
    assert_eq!(release(&mut simulation), initial);
    assert!(simulation.run_prompt(0) > 0);

    simulation.submit(generate(vec![1; 1000], 10));
    assert_ne!(release(&mut simulation), initial);
    assert_ne!(release(&mut simulation), initial);
    simulation.finish(MAX_ROWS);
    assert_eq!(release(&mut simulation), initial);
    assert_eq!(simulation.run_prompt(0), 0);
    simulation.check_outcome();
}

#[test]
fn without_memory_a_request_waits_and_then_runs() {
    let mut simulation = Simulation::starting_with(LIMITS, SMALLEST_CACHE);
    simulation.memory = 20;
    let id = simulation.submit(generate(vec![1; 1000], 10));
    for _ in 0..3 {
        simulation.scheduler.resume_growth();
        simulation.turn(MAX_ROWS, 1);
        assert!(simulation.scheduler.is_out_of_memory() && simulation.events_of(id).is_empty());
    }
    simulation.memory = 40;
    simulation.finish(MAX_ROWS);
    simulation.check_outcome();
}
