//! Qwen3.5's vision tower, as an `mmproj` file holds it.

use safetensors::Dtype;
use serde_json::{Value, json};

use super::{
    header::Header,
    names::{look_up, unknown_tensor},
};
use crate::{
    checkpoint::{
        reader::{FileReader, Span},
        tensor::Tensor,
    },
    error::Result,
};

const OUTSIDE_BLOCKS: [(&str, &str); 5] = [
    ("v.patch_embd", "patch_embed.proj"),
    ("v.position_embd", "pos_embed"),
    ("v.post_ln", "merger.norm"),
    ("mm.0", "merger.linear_fc1"),
    ("mm.2", "merger.linear_fc2"),
];

const IN_A_BLOCK: [(&str, &str); 6] = [
    ("ln1", "norm1"),
    ("ln2", "norm2"),
    ("attn_qkv", "attn.qkv"),
    ("attn_out", "attn.proj"),
    ("ffn_up", "mlp.linear_fc1"),
    ("ffn_down", "mlp.linear_fc2"),
];

/// The converter parts the patches' projection by frame.
const FRAMES: [&str; 2] = ["v.patch_embd.weight", "v.patch_embd.weight.1"];

/// The model's `vision_config`, with the processors' configs in it. The file does not keep their limits
/// on pixels, so these are the ones that Qwen3.5 is published with.
pub fn vision_config(header: &Header, text_width: u32) -> Result<Value> {
    let metadata = header.metadata();
    metadata.require::<String>("clip.projector_type")?;
    metadata.only("clip.projector_type", &["qwen3vl_merger".into()])?;
    let size = |key: &str| metadata.size(&format!("clip.vision.{key}"));
    let output_width = size("projection_dim")?;
    if output_width != text_width {
        return Err(
            metadata.wrong(format!("this tower is for a model {output_width} wide, not {text_width}"))
        );
    }
    // Qwen3-VL's tower is of the same type, but has more parts.
    renamed(header, header.tensors.iter().filter(|tensor| tensor.name != FRAMES[1]).cloned())?;
    let patch_side = size("patch_size")?;
    let mean: [f32; 3] = metadata.require("clip.vision.image_mean")?;
    let deviation: [f32; 3] = metadata.require("clip.vision.image_std")?;
    let processor = |least: u64, most: u64| json!({"image_mean": mean, "image_std": deviation, "min_pixels": least, "max_pixels": most});
    let least = metadata.get("clip.vision.image_min_pixels")?.unwrap_or(65_536);
    let most = metadata.get("clip.vision.image_max_pixels")?.unwrap_or(16_777_216);
    Ok(json!({
        "depth": size("block_count")?,
        "hidden_size": size("embedding_length")?,
        "intermediate_size": size("feed_forward_length")?,
        "num_heads": size("attention.head_count")?,
        "patch_size": patch_side,
        "num_position_embeddings": u64::from(size("image_size")? / patch_side).pow(2),
        "spatial_merge_size": metadata.get::<u32>("clip.vision.spatial_merge_size")?,
        "image_processor": processor(least, most),
        "video_processor": processor(4096, 25_165_824),
    }))
}

/// Under transformers' names. The file must be downloaded.
pub fn tensors(header: &Header) -> Result<Vec<Tensor>> {
    renamed(
        header,
        header
            .tensors
            .iter()
            .filter(|tensor| !FRAMES.contains(&&*tensor.name))
            .cloned()
            .chain([patch_projection(header)?]),
    )
}

fn renamed(header: &Header, stored: impl Iterator<Item = Tensor>) -> Result<Vec<Tensor>> {
    let translate = |tensor: &Tensor| {
        let (module, kind) = tensor.name.rsplit_once('.')?;
        let module = match module.strip_prefix("v.blk.").and_then(|rest| rest.split_once('.')) {
            Some((index, module)) => format!("blocks.{index}.{}", look_up(&IN_A_BLOCK, module)?),
            None => look_up(&OUTSIDE_BLOCKS, module)?.into(),
        };
        Some(Tensor { name: format!("model.visual.{module}.{kind}"), ..tensor.clone() })
    };
    stored
        .map(|tensor| translate(&tensor).ok_or_else(|| unknown_tensor(header.metadata(), &tensor.name)))
        .collect()
}

/// With its frames between its channels and its pixels again. It is a few megabytes.
fn patch_projection(header: &Header) -> Result<Tensor> {
    let frames = FRAMES.map(|name| header.tensors.iter().find(|tensor| tensor.name == name));
    let missing = || header.metadata().wrong(format!("{} is missing or wrong", FRAMES[1]));
    let [Some(first), Some(second)] = frames else { return Err(missing()) };
    let (&[rows, channels, height, width], true) = (&first.shape[..], first.shape == second.shape) else {
        return Err(missing());
    };
    let mut values = [Vec::new(), Vec::new()];
    for (frame, values) in [first, second].into_iter().zip(&mut values) {
        frame.float()?.decode(&FileReader::default().read_all(&frame.span)?, values);
    }
    let [early, late] = values.each_ref().map(|values| values.chunks((height * width) as usize));
    let joined = Vec::from_iter(early.zip(late).flat_map(|(early, late)| early.iter().chain(late).copied()));
    Ok(Tensor {
        name: first.name.clone(),
        dtype: Dtype::F32,
        block: None,
        shape: vec![rows, channels, 2, height, width],
        span: Span::in_memory(bytemuck::pod_collect_to_vec(&joined)),
    })
}
