//! Qwen3.8-Flash-Next: Qwen3.5-MoE with several residual streams, an indexer before its attention, and a table of
//! n-grams.

use serde_json::Value;

use super::{
    attention::check_heads,
    blocks::{self, HasTensor, Linear, Norm},
    ngrams::NgramTable,
    qwen3_5::Parts,
};
use crate::{
    checkpoint::Config,
    error::Result,
    program::{
        ActivationId, Builder, Columns, Combine, ConvolutionShape, Function, IndexShape, Mapping, Op,
        Operand, Pairing, Program, RESIDUAL, Rope, Transform, Weight,
    },
};

pub fn program(whole: &Config, has: HasTensor) -> Result<Program> {
    let mut config = whole.text()?;
    if let Some(Value::Array(kinds)) = config.fields.get_mut("layer_types") {
        kinds
            .iter_mut()
            .filter(|kind| *kind == "indexed_attention" || *kind == "qwen_sparse_attention")
            .for_each(|kind| *kind = "full_attention".into());
    }
    let config = &config;
    config.only("output_gate_type", &["silu".into(), "sigmoid".into()])?;
    let is_sigmoid = config.get::<String>("output_gate_type")?.is_some_and(|gate| gate == "sigmoid");
    let mut parts =
        Parts::read(config, if is_sigmoid { Combine::SigmoidGate } else { Combine::Gate }, false, has)?;
    parts.shape.index = Some(index_shape(config, &parts.rope)?);
    let experts = Parts::experts(config, config.flag("norm_topk_prob", true)?)?;
    let hidden = config.size("hidden_size")?;
    let streams = Streams {
        count: config.size_or("hc_count", 4)?,
        rank: config.size_or("hc_lowrank", 320)?,
        norm: parts.norm,
    };
    config.product("the residual streams", &[streams.count, hidden])?;
    let root = blocks::text_root(whole, has);
    let tables = NgramTable::read_all(config)?;

    let mut b = blocks::begin(&format!("{root}.embed_tokens"), config.size("vocab_size")?, hidden);
    b.split_residual(streams.count);
    let output = b.kept("block output", hidden);
    for (index, is_recurrent) in parts.recurrent_layers()?.into_iter().enumerate() {
        let layer = format!("{root}.layers.{index}");
        if let Some(table) = tables.iter().find(|table| table.layer == index) {
            streams.add_ngrams(&mut b, &format!("{layer}.ple"), table);
            b.end_stage(index);
        }
        let input = b.activation("normed", hidden);
        streams.read(&mut b, &format!("{layer}.attn_hyper_connection"), input, true);
        if !is_recurrent {
            indexer(&mut b, &format!("{layer}.self_attn.indexer"), input, &parts, has);
        }
        parts.mix(&mut b, &layer, is_recurrent, [input, output], Combine::Replace);
        streams.write(&mut b, output);
        b.end_stage(index);

        let input = b.kept("routed", hidden);
        streams.read(&mut b, &format!("{layer}.mlp_hyper_connection"), input, true);
        b.map(input, output, Mapping::copy(hidden).scaled(0.0));
        experts.block(&mut b, &layer, [input, output], has);
        streams.write(&mut b, output);
        b.end_stage(index);
    }
    let input = b.activation("normed", hidden);
    streams.read(&mut b, &format!("{root}.hyper_connection_mixer"), input, false);
    let head = blocks::head_module(whole, has)?.and(blocks::head_module(config, has)?);
    let logits = blocks::head(&mut b, input, head);
    Ok(b.finish(logits, parts.context))
}

fn index_shape(config: &Config, rope: &Rope) -> Result<IndexShape> {
    config.only("indexer_kv_heads", &[1.into()])?;
    config.only("indexer_compress_ratio", &[1, 2, 4, 8, 16].map(Value::from))?;
    let group = config.size("indexer_compress_ratio")?;
    let budget = config.size("indexer_budget")?;
    let [heads, width] = [config.size("indexer_n_heads")?, config.size("indexer_head_dim")?];
    check_heads(config, heads, 1, width, IndexShape::MAX_WIDTH)?;
    if !budget.is_multiple_of(group)
        || 2 * rope.frequencies.len() > width as usize
        || heads > IndexShape::MAX_HEADS
    {
        return Err(config.wrong("the indexer's sizes do not fit together".into()));
    }
    Ok(IndexShape { heads, width, group, chosen_groups: budget / group })
}

/// A group's key is the normalized mean of its tokens', turned by its first position. All but the norm's divisor
/// is linear, so each token's key is weighted and turned before it is cached.
fn indexer(b: &mut Builder, module: &str, input: ActivationId, parts: &Parts, has: HasTensor) {
    let Some(IndexShape { heads, width, group, .. }) = parts.shape.index else { return };
    let linear = |name| Linear::new(format!("{module}.{name}"), false);
    let [query, key] = match has(&format!("{module}.q_proj.weight")) {
        true => ["q_proj", "k_proj"].map(linear),
        false => linear("index_qk_proj").split([heads * width, width]),
    };
    let queries = query.apply(b, input, "index queries", heads * width);
    let queries =
        parts.norm.apply(b, &format!("{module}.q_layernorm"), width, queries, "normed index queries");
    let plain_keys = key.apply(b, input, "plain index keys", width);
    let keys = b.mapped(plain_keys, "index keys", Mapping::copy(width));
    let weight =
        b.vector(Weight::whole(format!("{module}.k_layernorm.weight"), &[width]), parts.norm.transform);
    b.push(Op::Map {
        input: Operand::Vector(weight),
        output: keys,
        mapping: Mapping::copy(width).combined(Combine::Multiply),
    });
    for (turned, step) in [(queries, 1), (keys, group)] {
        let rope = b.rope(&Rope { step, ..parts.rope.clone() });
        b.push(Op::Rotate { queries: turned, keys: None, head_width: width, pairing: Pairing::Halves, rope });
    }
    b.push(Op::Select { queries, keys, plain_keys, epsilon: parts.norm.epsilon, shape: parts.shape });
}

struct Streams {
    count: u32,
    rank: u32,
    norm: Norm,
}

impl Streams {
    /// Normalizes each stream by itself.
    fn normed(&self, b: &mut Builder, module: &str, input: ActivationId, name: &'static str) -> ActivationId {
        let all = b.width(input);
        let output = b.activation(name, all);
        let weight = Some(b.vector(Weight::whole(format!("{module}.weight"), &[all]), self.norm.transform));
        b.push(Op::Norm {
            input,
            output,
            weight,
            width: b.hidden(),
            epsilon: self.norm.epsilon,
            weight_per_group: true,
            combine: Combine::Replace,
        });
        output
    }

    /// Mixes a block's input, and works out how much of its output each stream will gain.
    fn read(&self, b: &mut Builder, module: &str, input: ActivationId, will_write: bool) {
        let linear = |name| Linear::new(format!("{module}.{name}"), false);
        let share = 1.0 / self.count as f32;
        let hidden = b.hidden();
        let normed = self.normed(b, &format!("{module}.hc_norm"), RESIDUAL, "normed streams");
        let low = linear("input_mix_weight_down").apply(b, normed, "low mix", self.rank);
        b.map(low, low, Mapping::copy(self.rank).through(share, Function::Silu));
        let mix = linear("input_mix_weight_up").apply(b, low, "streams", self.count * hidden);
        b.map(normed, mix, Mapping::copy(self.count * hidden).combined(Combine::SigmoidGate));
        b.map(
            mix,
            input,
            Mapping { terms: self.count, term_stride: hidden, ..Mapping::copy(hidden).scaled(share) },
        );
        if will_write {
            let gains = b.kept("stream gains", self.count);
            linear("block_inject_weight").sensitive().onto(b, normed, gains, Combine::Replace);
            b.map(gains, gains, Mapping::copy(self.count).through(share, Function::Sigmoid).scaled(2.0));
        }
    }

    fn write(&self, b: &mut Builder, output: ActivationId) {
        let gains = b.kept("stream gains", self.count);
        self.add_scaled(b, output, gains);
    }

    /// Adds the values to each stream, times its gain, and gives what it added.
    fn add_scaled(&self, b: &mut Builder, values: ActivationId, gains: ActivationId) -> ActivationId {
        let hidden = b.hidden();
        let spread = b.mapped(values, "streams", Mapping::repeat(self.count, hidden));
        b.map(gains, spread, Mapping::scale_groups(self.count, hidden));
        b.map(spread, RESIDUAL, Mapping::copy(self.count * hidden).combined(Combine::Add));
        spread
    }

    /// The looked-up value enters each stream as far as its key matches that stream, and again through a convolution.
    fn add_ngrams(&self, b: &mut Builder, module: &str, table: &NgramTable) {
        let linear = |name| Linear::new(format!("{module}.{name}"), false);
        let hidden = b.hidden();
        let all = self.count * hidden;
        let looked_up = b.kept_apart("n-grams", table.width);
        let rows = Weight::whole(format!("{module}.ple_embedding.ngram_embedding.weight"), &table.shape);
        b.look_up(rows, Some(table.ngrams.clone()), 1.0, looked_up);
        let keys = linear("key_proj").apply(b, looked_up, "streams", all);
        let keys = self.normed(b, &format!("{module}.norm_key"), keys, "n-gram keys");
        let queries = self.normed(b, &format!("{module}.norm_query"), RESIDUAL, "normed streams");
        b.map(queries, keys, Mapping::copy(all).combined(Combine::Multiply));
        let sums = Mapping {
            terms: hidden,
            term_stride: 1,
            ..Mapping::gather(self.count, 1, Columns::runs(0, hidden))
        };
        let gains = b.mapped(
            keys,
            "n-gram gains",
            sums.through((hidden as f32).sqrt().recip(), Function::SigmoidOfRoot),
        );
        let values = linear("value_proj").apply(b, looked_up, "normed", hidden);
        let added = self.add_scaled(b, values, gains);

        let input = self.normed(b, &format!("{module}.norm_conv"), added, "normed streams");
        let shape = ConvolutionShape {
            channels: all,
            taps: table.taps,
            dilation: table.ngrams.multipliers.len() as u32,
        };
        let taps = b
            .vector(Weight::whole(format!("{module}.conv1d.weight"), &[all, 1, table.taps]), Transform::None);
        b.push(Op::Convolve { input, output: added, spare: keys, taps, shape });
        b.map(added, RESIDUAL, Mapping::copy(all).combined(Combine::Add));
    }
}
