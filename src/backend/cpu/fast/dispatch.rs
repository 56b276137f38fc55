//! Runs each kernel at one level.

use std::{hint::black_box, sync::Arc};

use super::{attention, index, map, product, recurrent, rowwise, workers::Workers};
use crate::backend::{
    buffer::Buffer,
    cpu::{
        memory::view,
        pool::Pool,
        scalar,
        simd::{LANES, Level, READING, Reading, Simd, Vector, WithSimd, prefetch},
    },
    info::Precision,
    kernel::Kernel,
};

#[derive(Clone)]
pub struct Kernels {
    pub level: Level,
    pub pool: Arc<Pool>,
    pub precision: Precision,
    shared: Vec<Vector>,
}

impl Kernels {
    pub fn new(level: Level, pool: Pool, precision: Precision) -> Self {
        Self { level, pool: Arc::new(pool), precision, shared: Vec::new() }
    }

    pub fn run(&mut self, kernel: &Kernel) {
        self.level.run(Call(self, kernel));
    }

    /// Nothing but the multiply-adds that `exact` uses for quantized weights; gives their number.
    pub fn run_peak(&self) -> u64 {
        self.level.run(Peak(&self.pool))
    }

    /// Nothing but reads, a word from each cache line, as the products make them.
    pub fn read_through(&self, buffers: &[&Buffer]) {
        for buffer in buffers {
            let bytes = view::<u8>(buffer);
            let bytes = &*bytes;
            const TASK_BYTES: usize = 1 << 20;
            let Reading { streams, prefetch_bytes } = *READING;
            let stream_bytes = TASK_BYTES / streams;
            self.pool.run(bytes.len() / TASK_BYTES, &|task| {
                let mut all = 0;
                for line in (task * TASK_BYTES..).step_by(64).take(stream_bytes / 64) {
                    for stream in 0..streams {
                        prefetch::<true>(bytes, line + stream * stream_bytes + prefetch_bytes);
                        all ^= bytes[line + stream * stream_bytes];
                    }
                }
                black_box(all);
            });
        }
    }

    /// The bits that activations keep in a product with so many tokens, at the least.
    pub fn least_bits(&self, tokens: u32) -> u32 {
        if self.precision == Precision::Fast && tokens as usize >= product::LEAST_TOKENS_FOR_BYTES {
            8
        } else {
            16
        }
    }
}

struct Call<'a>(&'a mut Kernels, &'a Kernel<'a>);

impl WithSimd for Call<'_> {
    type Output = ();

    fn with<V: Simd>(self, v: V) {
        let Self(Kernels { pool, precision, shared, .. }, kernel) = self;
        let workers = Workers { v, pool, precision: *precision, shared };
        match kernel {
            Kernel::Product(kernel) => product::multiply(workers, kernel),
            Kernel::Attention(kernel) => attention::attend(workers, kernel),
            Kernel::DeltaNet(kernel) => recurrent::delta_net(workers, kernel),
            Kernel::RmsNorm(kernel) => rowwise::rms_norm(workers, kernel),
            Kernel::LayerNorm(kernel) => rowwise::layer_norm(workers, kernel),
            Kernel::Gelu(kernel) if !kernel.is_exact => rowwise::gelu(workers, kernel),
            Kernel::Map(kernel) => map::map(workers, kernel),
            Kernel::Select(kernel) => index::select(workers, kernel),
            Kernel::Rotary(kernel) => rowwise::rotate(workers, kernel),
            Kernel::Summarize(kernel) => rowwise::summarize(workers, kernel),
            // These only move rows, or have too little work to share.
            other => scalar::run(other),
        }
    }
}

struct Peak<'a>(&'a Pool);

impl WithSimd for Peak<'_> {
    type Output = u64;

    fn with<V: Simd>(self, v: V) -> u64 {
        const STEPS: usize = 1 << 14;
        const CHAINS: usize = 6;
        let tasks = 16 * self.0.threads();
        self.0.run(tasks, &|_| {
            v.enable(
                #[inline(always)]
                || {
                    // A wide level needs more sums in flight.
                    let mut sums = black_box([v.shorts(1); 2 * CHAINS]);
                    for _ in 0..STEPS {
                        for sum in &mut sums[..if V::IS_WIDE { 2 * CHAINS } else { CHAINS }] {
                            *sum = v.dot_shorts(*sum, *sum, *sum);
                        }
                    }
                    black_box(sums);
                },
            )
        });
        (tasks * STEPS * CHAINS * 2 * LANES) as u64 * if V::IS_WIDE { 2 } else { 1 }
    }
}
