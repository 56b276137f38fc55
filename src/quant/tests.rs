use serde::Deserialize;

use super::ggml::BlockType;

#[derive(Deserialize)]
struct Sample {
    name: String,
    /// Where the blocks start in the file of samples. Their weights follow them.
    offset: usize,
    blocks: usize,
}

/// The samples are random blocks, with what Python's `gguf.quants.dequantize` makes of them.
#[test]
fn each_block_type_decodes_as_in_python() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/blocks");
    let bytes = std::fs::read(folder.join("samples.bin")).unwrap();
    let samples: Vec<Sample> = crate::small_file::read_json(&folder.join("samples.json")).unwrap().unwrap();
    for kind in BlockType::ALL {
        let sample = samples.iter().find(|sample| sample.name == kind.name()).unwrap();
        let (blocks, rest) = bytes[sample.offset..].split_at(sample.blocks * kind.bytes());
        let expected: Vec<f32> = bytemuck::pod_collect_to_vec(&rest[..4 * sample.blocks * kind.weights()]);
        let mut found = vec![f32::NAN; expected.len()];
        kind.decode(blocks, &mut found);
        assert!(found.len() >= 1024 && found == expected, "{}", kind.name());
    }
}

#[test]
fn each_grid_is_whole() {
    let sizes = BlockType::ALL.into_iter().filter_map(|kind| Some(kind.grid()?.entries.len()));
    assert_eq!(Vec::from_iter(sizes), [256, 512, 256, 2048, 512, 1024, 2048]);
}
