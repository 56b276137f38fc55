//! What the repository's own tools and benchmarks need from inside. It is no part of the
//! library's interface, and changes without notice.

#![allow(missing_docs)]

use std::hint::black_box;

use crate::{
    backend::gpu::kernels::catalogue::{catalogue, rx6400},
    check::weights::random_matrix,
    compress::quantize,
    error::Result,
    media::{RgbImage, resize},
    plan::{Buckets, place},
    program::Rope,
    quant::Format,
    random::Random,
    sampling::{Sampler, Sampling},
    size::KIB,
};

pub struct Shader {
    pub name: String,
    pub wgsl: String,
    pub is_default: bool,
    pub loop_products: Option<u32>,
}

/// Every variant that an RX 6400 may run.
pub fn rx6400_shaders() -> Result<Vec<Shader>> {
    let shaders = catalogue(&rx6400()).into_iter().map(|entry| {
        Ok(Shader {
            wgsl: entry.variant.wgsl()?,
            name: entry.name,
            is_default: entry.is_default,
            loop_products: entry.loop_products,
        })
    });
    shaders.collect()
}

pub type Work = (&'static str, Box<dyn FnMut()>);

/// What the host does for each token, plan, picture or compressed matrix.
pub fn host_work() -> Result<Vec<Work>> {
    fn work<T>(name: &'static str, run: impl Fn() -> T + 'static) -> Work {
        (name, Box::new(move || drop(black_box(run()))))
    }
    let sampling =
        Sampling { temperature: Some(0.7), top_k: Some(20), top_p: Some(0.9), ..Sampling::default() };
    let sampler = Sampler::new(&sampling, &sampling, &[])?;
    let logits = Vec::from_iter(Random::new(0).values(248_320).iter().map(|value| 15.0 * value));
    let weights = Random::new(0).values(1 << 20);
    let picture = RgbImage::new(4000, 3000);
    let matrices = vec![random_matrix(Format::Nf4Nested, 1024, 1024, 64); 560];
    let rope = Rope {
        long: None,
        step: 1,
        takes_divisors: true,
        frequencies: vec![0.1; 64],
        axes: vec![0; 64],
        magnitude: 1.0,
    };
    Ok(vec![
        work("draw a token among 248,320", move || sampler.draw(logits.clone())),
        work("rotary angles for 256 rows", move || {
            Vec::from_iter((0..256).flat_map(|row| rope.cos_sin([row; 3], false)))
        }),
        work("cut and place 560 matrices", move || {
            place(&Buckets::cut(&matrices, 400 * KIB), 1 << 26, 1 << 27)
        }),
        work("quantize a million weights to NF4", move || quantize::nf4(&weights, &mut vec![0.0; 1 << 14])),
        work("scale 12 megapixels down to one", move || resize(&picture, [1152, 864])),
    ])
}
