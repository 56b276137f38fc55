//! The same forward loop over another back end.

use super::*;
use crate::{
    backend::cpu::CpuDevice,
    check::{Checker, case::Harness},
    checkpoint::Tensors,
    model::Weights,
    oracle::Setup,
    plan::{Machine, Planner, Settings},
    program::{Op, RopeId},
    runtime::{Detail, Logits, PassSize, Retention, Run, Runtime},
};

#[test]
fn the_scalar_back_end_gives_transformers_answers_for_every_fixture() {
    let harness = &mut Harness::new(&CpuDevice::scalar(), &Default::default()).unwrap();
    let mut checker = Checker { harness, findings: Vec::new(), on_finding: &mut |_| {} };
    checker.fixtures(&fixture(""), &Options::default(), &[Setup::Resident]).unwrap();
    let failed = Vec::from_iter(checker.findings.iter().filter(|finding| !finding.passed));
    assert!(checker.findings.len() > 40 && failed.is_empty(), "{failed:#?}");
}

/// With `varied`, the second layer has heads twice as wide, its own rotation, a window and fewer chosen experts.
fn logits_of_a_mixture(device: &Arc<dyn Device>, varied: bool) -> Vec<f32> {
    let folder = fixture("mixtral");
    let tensors = Tensors::open(&folder).unwrap();
    let model = Model::locate(folder.to_str().unwrap(), &Options::default()).unwrap();
    let mut program = crate::model::program_for(&model.config, &tensors).unwrap();
    let mut narrow = program.ropes[0].clone();
    narrow.frequencies.truncate(narrow.frequencies.len() / 2);
    program.ropes.push(narrow);
    for stage in program.stages.iter_mut().filter(|stage| varied && stage.layer == 1) {
        stage.routed.iter_mut().for_each(|routed| routed.router.chosen = 1);
        for op in &mut stage.ops {
            match op {
                Op::Rotate { head_width, rope, .. } => {
                    *head_width *= 2;
                    *rope = RopeId(1);
                }
                Op::Store { shape, .. } | Op::Attend { shape, .. } => {
                    shape.heads /= 2;
                    shape.kv_heads /= 2;
                    shape.head_width *= 2;
                    shape.window = Some(9);
                }
                _ => {}
            }
        }
    }
    let weights = Weights::find(&program, &tensors).unwrap();
    let machine = Machine::survey(&**device, &Settings::default());
    let mut runtime = Runtime::new(
        device,
        Default::default(),
        Planner::new(program, weights, Settings::default(), machine),
    )
    .unwrap();
    let sequence = runtime.kv.open(&[], 0);
    let tokens = Vec::from_iter(1..200);
    let passes = [&tokens[..198], &tokens[198..]].map(|tokens| {
        let growth = [(sequence, tokens.len() as u32)];
        let mut forward =
            runtime.reserve(&growth, PassSize::new(tokens.len(), 1), Retention::default()).unwrap();
        let run = Run { detail: Detail::Whole, ..Run::new(sequence, tokens, Logits::Last) };
        forward.pass(&[run], &mut |_| {}).unwrap().remove(0).logits
    });
    passes.concat()
}

#[test]
fn layers_may_differ_in_their_shapes_rotation_and_routing() {
    let distance = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    let expected = logits_of_a_mixture(&CpuDevice::scalar(), true);
    assert!(distance(&logits_of_a_mixture(&open_gpu(), true), &expected) < 0.02);
    assert!(distance(&logits_of_a_mixture(&CpuDevice::scalar(), false), &expected) > 0.2);
}
