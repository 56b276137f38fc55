use std::path::Path;

use super::{config::Description, header::Header};
use crate::{checkpoint::Source, error::Result, random::Random, text::Tokenizer};

fn fixture(name: &str) -> Vec<u8> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/fixtures");
    std::fs::read(folder.join(name).join("model.gguf")).unwrap()
}

fn parse(bytes: &[u8]) -> Result<Header> {
    Header::read(bytes, Source::File { path: "model.gguf".into(), bytes: bytes.len() as u64, modified: None })
}

/// All that happens before a weight is read.
fn open(bytes: &[u8]) -> Result<()> {
    let header = parse(bytes)?;
    assert!(header.tensors.iter().all(|tensor| tensor.span.offset + tensor.span.bytes <= bytes.len() as u64));
    let Description { config, vocabulary, .. } = Description::of(header)?;
    crate::model::program(&config, &|_| false)?;
    Tokenizer::from_gguf(vocabulary)?.encode_raw("The water goes down, 12 feet.").map(drop)
}

#[test]
fn no_mutation_of_a_header_panics() {
    let random = &mut Random::new(15);
    for name in ["gguf-qwen2-yarn", "gguf-qwen3_5_moe", "gguf-mixtral"] {
        let sound = fixture(name);
        open(&sound).unwrap();
        let header_bytes = parse(&sound).unwrap().tensors[0].span.offset as u32;
        let mut refused = 0;
        for _ in 0..1500 {
            let mut bytes = sound.clone();
            // The keys and the tensors lie at the two ends, with the long lists between.
            let near_an_end =
                [random.below(1500), header_bytes - 1 - random.below(2000), random.below(header_bytes)];
            let at = near_an_end[random.below(3) as usize] as usize;
            match random.below(5) {
                0 => bytes[at] ^= 1 << random.below(8),
                1 => bytes[at] = random.bits() as u8,
                2 => bytes[at..at + 4].fill(0xff),
                3 => bytes[at..at + 4].fill(0),
                _ => bytes[at..at + 8].copy_from_slice(&(random.bits() >> random.below(64)).to_le_bytes()),
            }
            refused += usize::from(open(&bytes).is_err());
        }
        assert!((700..1500).contains(&refused), "{name}: {refused}");
    }
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    let sound = fixture("gguf-qwen3");
    for length in (0..sound.len() - 32).step_by(397) {
        let refusal = parse(&sound[..length]).err().unwrap().to_string();
        assert!(refusal.contains("truncated"), "{length}: {refusal}");
    }
}

#[test]
fn yarns_magnitude_follows_from_its_factor_alone() {
    let magnitude = |key: &str| {
        let mut header = parse(&fixture("gguf-qwen2-yarn")).unwrap();
        header.vocabulary.metadata.fields.insert(format!("qwen2.rope.scaling.{key}"), 0.878.into());
        Ok::<_, crate::Error>(
            crate::model::program(&Description::of(header)?.config, &|_| false)?.ropes[0].magnitude,
        )
    };
    assert!((magnitude("yarn_attn_factor").unwrap() - (1.0 + 0.1 * 4f32.ln())).abs() < 1e-6);
    assert!(magnitude("attn_factor").is_err());
}

#[test]
fn a_tower_with_more_parts_is_no_companion() {
    let path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/fixtures/gguf-qwen3_5-vision/mmproj-F32.gguf");
    let mut header = parse(&std::fs::read(path).unwrap()).unwrap();
    super::tower::vision_config(&header, 32).unwrap();
    header.tensors[0].name = "v.deepstack.0.fc1.weight".into();
    assert!(super::tower::vision_config(&header, 32).is_err());
}
