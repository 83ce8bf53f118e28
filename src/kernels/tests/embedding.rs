//! The embedding look-up.

use super::harness::*;
use crate::kernels::{
    self, Bucket, EmbeddedToken, Format, PlanConfig, Precision, Recorder, Sampler, Step, TOKEN_NONE, TOKEN_PLACEHOLDER,
};
use crate::testing::{Random, gpu, widened};
use crate::weights::grouped_formats;

#[test]
fn rows_come_from_any_shard_from_the_last_sample_or_from_the_host() {
    const WIDTH: u32 = 301;
    for format in FORMATS.into_iter().chain(grouped_formats().into_iter().map(Format::Grouped)) {
        let mut random = Random::new(2);
        let (table, rows) = random_matrix(&mut random, format, [37, WIDTH], Some(20));
        let mut step = Step::default();
        add_span(&mut step, 0, &[0, 36, 19, 20, TOKEN_NONE], &[]);
        add_span(&mut step, 9, &[TOKEN_PLACEHOLDER], &[]);
        step.spans[1].sequence_slot = 2;
        let sampler = Sampler::new(gpu(), 3, 3, 37).unwrap();
        sampler.set_token(gpu(), 2, 9, 25);
        let from_host = random.rows(step.rows.len(), WIDTH, 1.0);

        let mut workspace = new_workspace(1);
        workspace.write_step(&step);
        let mut recorder = Recorder::new(&mut workspace, PlanConfig::new(gpu().caps(), Precision::Fast, Bucket::of(6)));
        let output = tensor("output", WIDTH);
        write_rows(&output, &from_host);
        kernels::embedding(&mut recorder, &table, EmbeddedToken::Own, &sampler, &output).unwrap();
        run(&recorder.compile().unwrap(), step.extent());

        let expected = [&rows[0], &rows[36], &rows[19], &rows[20], &from_host[4], &rows[25]].map(|row| widened(row));
        assert_close(&read_rows(&output, 6), &expected, F32_LIMIT, &format!("{format:?}"));
    }
}
