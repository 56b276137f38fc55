//! Rotary frequencies, from either spelling of the config.

use std::f64::consts::TAU;

use crate::{
    checkpoint::{
        Config, FileReader, Tensors,
        gguf::{LONG_ROPE_DIVISORS, ROPE_DIVISORS},
    },
    error::Result,
    program::{LongRope, Rope},
    small_file::REMEDY,
};

/// Each step is rounded to single precision, as in transformers: at position 100,000 the last bit
/// of a frequency is a hundredth of a radian.
pub fn plain(config: &Config, theta: f64, turned_width: u32, head_width: u32) -> Result<Rope> {
    if theta <= 0.0 || !(2..=head_width).contains(&turned_width) || turned_width % 2 == 1 {
        return Err(config.wrong(format!(
            "rotary embedding of {turned_width} values a head with base {theta} is impossible"
        )));
    }
    let frequency = |pair| 1.0 / (theta as f32).powf((2 * pair) as f32 / turned_width as f32);
    Ok(Rope {
        frequencies: (0..turned_width / 2).map(frequency).collect(),
        axes: vec![0; turned_width as usize / 2],
        magnitude: 1.0,
        long: None,
        step: 1,
        takes_divisors: true,
    })
}

/// The rotation and the longest context. `turned_share` is the default for a family that can turn
/// part of a head; transformers' other families turn all of it.
pub fn read(
    config: &Config,
    head_width: u32,
    turned_share: Option<f64>,
    default_context: u32,
) -> Result<(Rope, u32)> {
    let section = config.section("rope_scaling")?.or(config.section("rope_parameters")?);
    let parameters = section.as_ref().unwrap_or(config);
    let either = |name| -> Result<Option<f64>> { Ok(parameters.get(name)?.or(config.get(name)?)) };
    let theta = either("rope_theta")?.unwrap_or(10_000.0);
    let kind = section.as_ref().map_or(Ok(None), kind)?.unwrap_or("default".into());
    let share = match (either("partial_rotary_factor")?, turned_share) {
        _ if kind == "proportional" => 1.0,
        (Some(share), None) if share != 1.0 => {
            return Err(config.unsupported(format!(
                "`partial_rotary_factor` is {share}, which this family does not have"
            )));
        }
        (given, default) => given.or(default).unwrap_or(1.0),
    };
    let mut rope = plain(config, theta, (f64::from(head_width) * share) as u32, head_width)?;
    let mut context = config.size_or("max_position_embeddings", default_context)?;
    let Some(scaling) = &section else { return Ok((rope, context)) };

    let original = f64::from(scaling.size_or("original_max_position_embeddings", context)?);
    match kind.as_str() {
        "default" => {}
        "linear" => {
            let factor: f32 = scaling.require("factor")?;
            rope.frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
        }
        // The frequencies are those of the whole head, but only its first pairs turn.
        "proportional" => {
            let turning =
                (either("partial_rotary_factor")?.unwrap_or(1.0) * f64::from(head_width) / 2.0) as usize;
            let factor: f32 = scaling.get("factor")?.unwrap_or(1.0);
            for (pair, frequency) in rope.frequencies.iter_mut().enumerate() {
                *frequency = if pair < turning { *frequency / factor } else { 0.0 };
            }
        }
        "longrope" => long_rope(&mut rope, scaling, original, context)?,
        "llama3" => {
            let (low, high): (f64, f64) =
                (scaling.require("low_freq_factor")?, scaling.require("high_freq_factor")?);
            stretch(&mut rope, scaling.require("factor")?, |_, frequency| {
                (high - original * frequency / TAU) / (high - low)
            });
        }
        "yarn" => {
            let factor = scaling.get("factor")?.unwrap_or(f64::from(context) / original);
            yarn(&mut rope, scaling, theta, original, factor)?;
            context = context.max((original * factor).min(f64::from(1 << 24)) as u32);
        }
        other => {
            return Err(config.unsupported(format!(
                "the rope type `{other}` is not one of default, linear, llama3, longrope, proportional, yarn"
            )));
        }
    }
    let long = rope.long.iter().flat_map(|long| &long.frequencies);
    if !rope.frequencies.iter().chain(long).chain([&rope.magnitude]).all(|value| value.is_finite()) {
        return Err(config.wrong("the rope scaling gives no finite frequencies".into()));
    }
    Ok((rope, context))
}

fn kind(scaling: &Config) -> Result<Option<String>> {
    Ok(scaling.get("rope_type")?.or(scaling.get("type")?))
}

/// What DeepSeek's scaling multiplies the scores by.
pub fn score_growth(config: &Config) -> Result<f32> {
    let Some(scaling) = config.section("rope_scaling")?.or(config.section("rope_parameters")?) else {
        return Ok(1.0);
    };
    let is_scaled = kind(&scaling)?.is_some_and(|kind| kind != "default");
    let weight: f32 = scaling.get("mscale_all_dim")?.filter(|_| is_scaled).unwrap_or(0.0);
    Ok((1.0 + 0.1 * weight * scaling.get("factor")?.unwrap_or(1.0f32).max(1.0).ln()).powi(2))
}

fn long_rope(rope: &mut Rope, scaling: &Config, original: f64, context: u32) -> Result<()> {
    let divided = |name| -> Result<Vec<f32>> {
        // A GGUF file holds them as tensors.
        let factors: Vec<f32> =
            if scaling.is_gguf { vec![1.0; rope.frequencies.len()] } else { scaling.require(name)? };
        if factors.len() != rope.frequencies.len() {
            return Err(scaling.wrong(format!(
                "`{name}` has {} entries for {} pairs",
                factors.len(),
                rope.frequencies.len()
            )));
        }
        Ok(rope.frequencies.iter().zip(factors).map(|(frequency, factor)| frequency / factor).collect())
    };
    let long = LongRope { most_short_tokens: original as u32, frequencies: divided("long_factor")? };
    rope.frequencies = divided("short_factor")?;
    rope.long = Some(long);
    let factor = scaling.get("factor")?.unwrap_or(f64::from(context) / original);
    let implied = (1.0 + factor.max(1.0).ln() / original.ln()).sqrt();
    rope.magnitude = scaling.get("attention_factor")?.unwrap_or(implied) as f32;
    Ok(())
}

/// A GGUF file holds some kinds of scaling as tensors.
pub fn apply_stored_divisors(rope: &mut Rope, tensors: &Tensors) -> Result<()> {
    if !rope.takes_divisors || tensors.headers_only {
        return Ok(());
    }
    let long = rope.long.as_mut().map(|long| (LONG_ROPE_DIVISORS, &mut long.frequencies));
    for (name, frequencies) in [(ROPE_DIVISORS, &mut rope.frequencies)].into_iter().chain(long) {
        let Some(tensor) = tensors.find(name) else { continue };
        let (span, float) = tensors.floats(name, &[frequencies.len() as u32])?;
        let mut divisors = Vec::new();
        float.decode(&FileReader::default().read_all(&span)?, &mut divisors);
        if !divisors.iter().all(|&divisor| divisor.is_normal() && divisor > 0.0) {
            return Err(tensor.fault(format_args!("has a value that is not positive; {REMEDY}")));
        }
        frequencies.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= divisor);
    }
    Ok(())
}

/// Deals the pairs out to time, height and width in turn, while each has some of its section left.
pub fn interleave_axes(config: &Config, rope: &mut Rope) -> Result<()> {
    let section = config.section("rope_scaling")?.or(config.section("rope_parameters")?);
    let sizes: Option<[usize; 3]> = section.map_or(Ok(None), |section| section.get("mrope_section"))?;
    for (pair, axis) in rope.axes.iter_mut().enumerate() {
        *axis = if pair / 3 < sizes.unwrap_or([11, 11, 10])[pair % 3] { pair % 3 } else { 0 };
    }
    Ok(())
}

/// Slows each pair by `factor` where `share` is 1 or more, not at all at 0 or less, and blends between.
fn stretch(rope: &mut Rope, factor: f64, share: impl Fn(f64, f64) -> f64) {
    for (pair, frequency) in rope.frequencies.iter_mut().enumerate() {
        let plain = f64::from(*frequency);
        let share = share(pair as f64, plain).clamp(0.0, 1.0);
        *frequency = (plain / factor * share + plain * (1.0 - share)) as f32;
    }
}

fn yarn(rope: &mut Rope, scaling: &Config, theta: f64, original: f64, factor: f64) -> Result<()> {
    let nonzero = |name| scaling.get::<f64>(name).map(|value| value.filter(|&value| value != 0.0));
    let pairs = rope.frequencies.len() as f64;
    // The pair that makes so many turns over the original context.
    let pair_with = |turns: f64| pairs * (original / (turns * TAU)).ln() / theta.ln();
    let mut low = pair_with(nonzero("beta_fast")?.unwrap_or(32.0));
    let mut high = pair_with(nonzero("beta_slow")?.unwrap_or(1.0));
    if scaling.flag("truncate", true)? {
        low = low.floor();
        high = high.ceil();
    }
    let low = low.max(0.0);
    let high = high.min(2.0 * pairs - 1.0);
    let span = if low == high { 0.001 } else { high - low };
    stretch(rope, factor, |pair, _| (pair - low) / span);

    let growth = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    let implied = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
        (Some(turned), Some(all)) => growth(turned) / growth(all),
        _ => growth(1.0),
    };
    rope.magnitude = scaling.get("attention_factor")?.unwrap_or(implied) as f32;
    Ok(())
}
