//! Each draft against its reference.

use std::path::Path;
use std::sync::Arc;

use safetensors::SafeTensors;

use super::*;
use crate::engine::{Grammar, Matcher};
use crate::kernels::{MAX_VERIFY_ROWS, Sampler};
use crate::testing::gpu;
use crate::{Request, Result};

/// Makes a reply start with these tokens, and leaves the rest free.
#[derive(Clone, Debug)]
struct Script(Vec<u32>);

impl Grammar for Script {
    fn start(&self) -> Box<dyn Matcher> {
        self.fork()
    }
}

impl Matcher for Script {
    fn mask(&mut self) -> Result<Vec<u32>> {
        let word = |index| self.0.first().map_or(u32::MAX, |token| u32::from(token / 32 == index) << (token % 32));
        Ok((0..8).map(word).collect())
    }

    fn accept(&mut self, _: u32) -> Result<()> {
        self.0.drain(..self.0.len().min(1));
        Ok(())
    }

    fn fork(&self) -> Box<dyn Matcher> {
        Box::new(self.clone())
    }
}

/// Submits a prompt and runs it up to its first token. Nothing else may run, so that its sequence slot is the first.
fn start(engine: &mut Engine, prompt: &[u32], script: &[u32], max_tokens: usize) -> Vec<(RequestId, Event)> {
    engine
        .submit(Request { grammar: Some(Arc::new(Script(script.to_vec()))), ..generate(prompt, max_tokens) })
        .unwrap();
    let mut events = Vec::new();
    while events.is_empty() {
        step(engine, &mut events, |_, _| {});
    }
    events
}

/// Returns the logits of the draft's last step, without the tokens that it rules out.
fn draft_logits(engine: &Engine, rows: usize) -> Vec<Vec<f32>> {
    let logits = &engine.runner.model.buffers.draft_logits;
    let values: Vec<f32> = block_on(gpu().read(&logits.buffer, rows * logits.stride() as usize)).unwrap();
    values
        .chunks(logits.stride() as usize)
        .map(|row| row.iter().copied().filter(|logit| *logit > -1e5).collect())
        .collect()
}

/// The rows of a tensor of four-byte values. `None` if the file has no such tensor.
pub fn expected<T: bytemuck::Pod>(folder: &Path, name: &str) -> Option<Vec<Vec<T>>> {
    let bytes = std::fs::read(folder.join("expected.safetensors")).unwrap();
    let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor(name).ok()?;
    let values: Vec<T> = bytemuck::pod_collect_to_vec(tensor.data());
    Some(values.chunks(*tensor.shape().last().unwrap()).map(<[T]>::to_vec).collect())
}

#[test]
fn a_heads_first_proposal_has_the_reference_logits_all_along_a_reply() {
    for (name, logits) in [
        (WITH_DRAFTS[0], "draft_logits"),
        (WITH_DRAFTS[1], "mtp_logits"),
        (WITH_DRAFTS[2], "draft_logits"),
        (QWEN3_5[0], "mtp_logits"),
        (QWEN3_5[1], "mtp_logits"),
    ] {
        let fixture = Fixture::named(name);
        check_first_proposals(load_with(&fixture, own_draft(&fixture), 1), &fixture, logits, 1..60);
    }
}

#[test]
fn a_head_in_a_gguf_file_has_the_reference_logits_after_a_long_prompt() {
    for name in QWEN3_5 {
        let checkpoint = block_on(Checkpoint::open(format!("tests/gguf/{name}.gguf"))).unwrap();
        let mut engine = load(&checkpoint, &EngineOptions { draft: Some(Draft::Mtp), ..exact() });
        pin(&mut engine, 1);
        check_first_proposals(engine, &Fixture::named(name), "mtp_logits", 100..120);
    }
}

/// Has the engine reply with the fixture's tokens at the positions `reply`, and compares the draft's logits at each step.
fn check_first_proposals(mut engine: Engine, fixture: &Fixture, logits: &str, reply: std::ops::Range<usize>) {
    let (rows, likeliest) =
        (expected::<f32>(&fixture.folder, logits).unwrap(), expected::<u32>(&fixture.folder, "draft_tokens"));
    let mut events = start(&mut engine, &fixture.ids[..reply.start], &fixture.ids[reply.clone()], 100);
    while events.len() < reply.len() {
        let (row, mut slot) = (reply.start + events.len() - 2, 0);
        let recent = step(&mut engine, &mut events, |_, batch| slot = batch.step.spans[0].sequence_slot);
        assert_same_logits(&draft_logits(&engine, 1), &rows[row..=row], &format!("{}, row {row}", fixture.name));
        assert!(likeliest.iter().all(|tokens| tokens[0][row] == recent[Sampler::recent_index(slot, row + 2)]));
    }
}

#[test]
fn a_heads_later_proposals_have_the_reference_logits_after_a_prompt_in_chunks() {
    for fixture in [WITH_DRAFTS[0], WITH_DRAFTS[2]].map(Fixture::named) {
        let mut rows = expected::<f32>(&fixture.folder, "draft_chain_logits").unwrap().into_iter();
        for (first_row, length) in expected::<u32>(&fixture.folder, "draft_chain_start").unwrap()[0]
            .iter()
            .flat_map(|row| [(*row as usize, 2), (*row as usize, 3)])
        {
            let mut engine = load_with(&fixture, own_draft(&fixture), length);
            engine.chunk = 7;
            let mut events = start(&mut engine, &fixture.ids[..=first_row], &fixture.ids[first_row + 1..], 10);
            // The reference goes on with the true tokens, so the proposals are put where nothing reads them.
            step(&mut engine, &mut events, |engine, batch| {
                for draw in batch.draft_steps.iter_mut().flat_map(|it| &mut it.step.samples) {
                    let position = draw.position as usize;
                    engine.runner.model.buffers.sampler.set_token(
                        gpu(),
                        draw.sequence_slot,
                        position,
                        *fixture.ids.get(position).unwrap_or(&0),
                    );
                    draw.position += MAX_VERIFY_ROWS as u32;
                }
            });
            assert_same_logits(
                &draft_logits(&engine, 1),
                &[rows.next().unwrap()],
                &format!("{}, {first_row} + {length}", fixture.name),
            );
        }
    }
}

fn draft_tokens(recent: &[u32], last_position: usize) -> Vec<u32> {
    (last_position + 1..last_position + MAX_VERIFY_ROWS)
        .map(|position| recent[Sampler::recent_index(0, position)])
        .collect()
}

#[test]
fn dflash2_has_the_reference_logits_and_proposals() {
    let fixture = Fixture::named("ricursive-ripple");
    let folder = &fixture.folder.join("draft");
    let [ids, lengths, walks] =
        ["input_ids", "context_len", "proposal"].map(|name| expected::<u32>(folder, name).unwrap());
    let logits = expected::<f32>(folder, "logits").unwrap();
    for ((&length, walk), logits) in lengths[0].iter().zip(walks).zip(logits.chunks(15)) {
        let (mut engine, (context, rest)) =
            (load_with(&fixture, own_draft(&fixture), 15), ids[0].split_at(length as usize));
        let mut events = start(&mut engine, context, &rest[..1], 20);
        let recent = step(&mut engine, &mut events, |_, _| {});
        assert_same_logits(&draft_logits(&engine, 15), logits, &format!("after {length} tokens"));
        assert_eq!(draft_tokens(&recent, context.len()), walk, "after {length} tokens");
    }
}

#[test]
fn dflash2_opens_with_the_recorded_verify_steps() {
    let fixture = Fixture::named("ricursive-ripple");
    let [prompt, reply, accepted, walks] = ["prompt_ids", "greedy_ids", "accepted", "round_proposal"]
        .map(|name| expected::<u32>(&fixture.folder.join("draft"), name).unwrap());
    let mut engine = fixture.load(&EngineOptions { draft: Some(own_draft(&fixture)), ..exact() });
    let mut events = start(&mut engine, &prompt[0], &[], 100);
    for (accepted, walk) in accepted[0].iter().zip(walks) {
        let before = events.len();
        let recent = step(&mut engine, &mut events, |_, _| {});
        assert_eq!(draft_tokens(&recent, prompt[0].len() + before - 1), walk);
        assert_eq!(events.len() - before, *accepted as usize + 1);
    }
    assert!(
        events.iter().zip(&reply[0]).all(|((_, event), token)| matches!(event, Event::Token { id, .. } if id == token))
    );
    let occupancy = engine.occupancy();
    assert_eq!([occupancy.drafted, occupancy.accepted], [6 * 15, accepted[0].iter().sum::<u32>().into()]);
}
