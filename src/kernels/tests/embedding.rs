//! The embedding look-up.

use super::harness::*;
use crate::kernels::{Bucket, Precision, Recorder, Sampler, Step, TOKEN_FED, TOKEN_NONE, Workspace};
use crate::testing::{Random, gpu, widened};

#[test]
fn rows_come_from_any_shard_from_the_last_draw_or_from_the_host() {
    const WIDTH: u32 = 301;
    for format in FORMATS {
        let mut random = Random::new(2);
        let (table, rows) = random_matrix(&mut random, format, [37, WIDTH], Some(20));
        let mut step = Step::default();
        add_span(&mut step, 0, &[0, 36, 19, 20, TOKEN_NONE], &[]);
        add_span(&mut step, 9, &[TOKEN_FED], &[]);
        step.spans[1].seat = 2;
        let sampler = Sampler::new(gpu(), 3, 3, 37).unwrap();
        sampler.tell(gpu(), 2, 9, 25);
        let from_host = random.rows(step.rows.len(), WIDTH, 1.0);

        let mut workspace = Workspace::new(gpu(), 1).unwrap();
        workspace.write_step(&step);
        let mut recorder = Recorder::new(&mut workspace, gpu().caps(), Precision::Fast, Bucket::of(6));
        let output = recorder.tensor("output", WIDTH).unwrap();
        write_rows(&output, &from_host);
        recorder.embed(&table, &sampler.recent, &output);
        run(&recorder.compile().unwrap(), step.extent());

        let expected = [&rows[0], &rows[36], &rows[19], &rows[20], &from_host[4], &rows[25]].map(|row| widened(row));
        assert_close(&read_rows(&output, 6), &expected, F32_LIMIT, &format!("{format:?}"));
    }
}
