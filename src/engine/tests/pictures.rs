//! What pictures cost, and what they do to the rest of the engine.

use super::*;
use crate::{Message, size::KIB};

const SEEING: &str = "qwen3_5-vision";

fn showing(name: &str) -> Message {
    let file =
        std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/pictures").join(name)).unwrap();
    Message::user("What is this?").with_image(file)
}

fn asking(messages: &[Message]) -> Request {
    Request { prompt: Prompt::Chat(messages.to_vec()), ..request(&fixture(SEEING), 5, 12) }
}

#[test]
fn a_prefix_is_reused_only_with_the_same_pictures() {
    let gpu = open_gpu();
    let folder = fixture(SEEING);
    let first = showing("grey.png");
    let other = showing("palette.png");
    let later = |first: &Message| asking(&[first.clone(), Message::assistant("Yes."), Message::user("And?")]);
    let alone = [&first, &other].map(|first| run(&gpu, &folder, &undrafted(), &later(first)));
    assert!(alone[0].prompt_ids == alone[1].prompt_ids && alone[0].logprobs != alone[1].logprobs);

    let mut engine = load(&gpu, &folder, &Options { reuse_prefixes: true, ..undrafted() });
    let opening = engine.generate(&asking(std::slice::from_ref(&first)), |_| {}).unwrap();
    let mut looked = false;
    let same = engine
        .generate(&later(&first), |event| looked |= matches!(event, crate::Event::Pictures(_)))
        .unwrap();
    assert!(same.reused_prompt_tokens >= opening.prompt_ids.len() - 1 && !looked);
    let different = engine.generate(&later(&other), |_| {}).unwrap();
    assert_eq!(different.reused_prompt_tokens, 0);
    assert_same_answer(&same, &alone[0]);
    assert_same_answer(&different, &alone[1]);
}

#[test]
fn the_tower_borrows_from_a_full_budget_and_gives_it_back() {
    let gpu = open_gpu();
    let folder = fixture(SEEING);
    let text = request(&folder, 40, 40);
    let picture = asking(&[showing("turned.png")]);
    let mut answers = Vec::new();
    // The first budget gives up all that it has, and the last has room for both.
    for budget in [560 * KIB, 720 * KIB, 4096 * KIB] {
        let mut engine = load(&gpu, &folder, &with_vram(budget, &undrafted()));
        let submit = |engine: &mut Engine, request| {
            let text = engine.model.encode_text(request).unwrap();
            engine.enqueue(request, engine.add_pictures(request, text).unwrap())
        };
        let before = engine.generate(&text, |_| {}).unwrap();
        let running = submit(&mut engine, &text).unwrap();
        let mut reports = [None, None];
        (0..5).for_each(|_| engine.advance(&mut |_, _| {}).unwrap());
        submit(&mut engine, &picture).unwrap();
        while engine.scheduler.count() > 0 {
            let mut listener = |id, update: Update| {
                if let Update::Finished(report) = update {
                    reports[usize::from(id != running)] = Some(*report.unwrap());
                }
            };
            engine.advance(&mut listener).unwrap();
        }
        let [interrupted, seen] = reports.map(Option::unwrap);
        assert_same_answer(&interrupted, &before);
        assert!(seen.peak_vram_bytes <= budget && !engine.runtime().plan().unwrap().streams());
        answers.push(seen);
    }
    answers.iter().for_each(|answer| assert_same_answer(answer, &answers[2]));
}

#[test]
fn drafts_after_a_picture_change_nothing() {
    let gpu = open_gpu();
    let folder = fixture(SEEING);
    let request = asking(&[showing("wide.png"), Message::assistant("So."), showing("wide.png")]);
    let expected = run(&gpu, &folder, &undrafted(), &request);
    for draft in [Draft::Ngram, Draft::Mtp] {
        let drafted = run(&gpu, &folder, &Options { draft, draft_tokens: Some(6), ..undrafted() }, &request);
        assert!(drafted.draft.drafted_tokens > 0);
        assert_same_answer(&drafted, &expected);
    }
}
