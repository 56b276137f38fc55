//! Cases for Gated DeltaNet: its output, and the state that it leaves.

use super::case::{Case, Rig, dot, sigmoid, wide};
use crate::{
    error::Result,
    kernels::{
        Segment,
        recurrent::{Chain, ChainTable, DeltaNet},
    },
    program::DeltaShape,
};

struct Reference {
    shape: DeltaShape,
    chains: Vec<Chain>,
    input: Vec<f32>,
    decay: Vec<f32>,
    strength: Vec<f32>,
    /// The taps, the rates and the biases.
    vectors: Vec<f32>,
    state: Vec<f32>,
}

impl Reference {
    /// A channel's input `age` tokens before a chain's `step`, from the state if need be.
    fn input(&self, chain: &Chain, step: usize, age: usize, channel: usize) -> f64 {
        let channels = self.shape.channels() as usize;
        let taps = self.shape.taps as usize;
        let history = (chain.unit * self.shape.state_words() + self.shape.matrix_words()) as usize;
        match step.checked_sub(age) {
            Some(step) => self.input[chain.rows[step] as usize * channels + channel].into(),
            None if chain.fresh => 0.0,
            None => self.state[history + (taps - 1 + step - age) * channels + channel].into(),
        }
    }

    fn convolved(&self, chain: &Chain, step: usize, channel: usize) -> f64 {
        let taps = self.shape.taps as usize;
        let sum = dot(
            wide(&self.vectors, channel * taps, taps),
            (0..taps).rev().map(|age| self.input(chain, step, age, channel)),
        );
        sum * sigmoid(sum)
    }

    /// One column of one head's matrix after so many steps, and the last step's output.
    fn column(&self, chain: &Chain, steps: usize, head: usize, column: usize) -> (Vec<f64>, f64) {
        let DeltaShape { key_heads, key_width, value_heads, value_width, taps } = self.shape;
        let [key_heads, key_width, heads, width] =
            [key_heads, key_width, value_heads, value_width].map(|size| size as usize);
        let stored = |key: usize| {
            let word = ((head * key_width / 4 + key / 4) * width + column) * 4 + key % 4;
            self.state[(chain.unit * self.shape.state_words()) as usize + word].into()
        };
        let mut state: Vec<f64> =
            (0..key_width).map(|key| if chain.fresh { 0.0 } else { stored(key) }).collect();
        let rates = (self.shape.channels() * taps) as usize;
        let mut output = 0.0;
        for step in 0..steps {
            let [query, key] = [0, key_heads].map(|first_head| {
                let first = (first_head + head / (heads / key_heads)) * key_width;
                let values: Vec<f64> =
                    (first..first + key_width).map(|channel| self.convolved(chain, step, channel)).collect();
                let length = (dot(values.clone(), values.clone()) + 1e-6).sqrt();
                values.into_iter().map(move |value| value / length)
            });
            let value = self.convolved(chain, step, 2 * key_heads * key_width + head * width + column);
            let gate = chain.rows[step] as usize * heads + head;
            let softplus = f64::from(self.decay[gate] + self.vectors[rates + heads + head]).exp().ln_1p();
            state
                .iter_mut()
                .for_each(|entry| *entry *= (f64::from(self.vectors[rates + head]) * softplus).exp());
            let delta =
                sigmoid(self.strength[gate].into()) * (value - dot(state.iter().copied(), key.clone()));
            state.iter_mut().zip(key).for_each(|(entry, key)| *entry += key * delta);
            output = dot(state.iter().copied(), query) / (key_width as f64).sqrt();
        }
        (state, output)
    }

    fn output(&self, index: usize) -> f64 {
        let width = self.shape.value_width as usize;
        let heads = self.shape.value_heads as usize;
        let row = (index / width / heads) as u32;
        let chain =
            self.chains.iter().find(|chain| chain.rows.contains(&row)).expect("every row is on a chain");
        self.column(chain, (row - chain.rows[0]) as usize + 1, index / width % heads, index % width).1
    }

    fn state(&self, index: usize) -> f64 {
        let chain = &self.chains[index / self.shape.state_words() as usize];
        let word = index % self.shape.state_words() as usize;
        let width = self.shape.value_width as usize;
        let quads = self.shape.key_width as usize / 4;
        let channels = self.shape.channels() as usize;
        match word.checked_sub(self.shape.matrix_words() as usize) {
            _ if !chain.commit => self.state[index].into(),
            Some(past) => self.input(
                chain,
                chain.rows.len(),
                self.shape.taps as usize - 1 - past / channels,
                past % channels,
            ),
            None => {
                self.column(chain, chain.rows.len(), word / 4 / width / quads, word / 4 % width).0
                    [word / 4 / width % quads * 4 + word % 4]
            }
        }
    }
}

/// A sequence for each length. If `varied`, the first is fresh and the second leaves its state alone.
pub fn delta_net(rig: &mut Rig, shape: DeltaShape, lengths: &[u32], varied: bool) -> Result<Case> {
    let mut rows = 0;
    let chains = lengths.iter().zip(0..).map(|(length, unit)| {
        rows += length;
        Chain {
            unit,
            rows: (rows - length..rows).collect(),
            fresh: varied && unit == 0,
            commit: !varied || unit != 1,
        }
    });
    let chains = Vec::from_iter(chains);
    let mut tables = Vec::new();
    let chain_table = ChainTable::append(&mut tables, &chains);
    let tables = rig.upload(&tables)?;
    let units = lengths.len() as u32;
    let heads = shape.value_heads;
    let tap_words = shape.channels() * shape.taps;
    let state_words = units * shape.state_words();
    let output_words = rows * heads * shape.value_width;
    let mut vectors = rig.random.values(tap_words + 2 * heads);
    vectors[tap_words as usize..][..heads as usize].iter_mut().for_each(|rate| *rate = -rate.abs());
    let (input, x) = rig.noise(rows * shape.channels())?;
    let (decay, a) = rig.noise(rows * heads)?;
    let (strength, b) = rig.noise(rows * heads)?;
    let (state, state_buffer) = rig.noise(state_words)?;
    let vector_buffer = rig.upload(&vectors)?;
    let convolved = rig.empty(rows * shape.channels())?;
    let output = rig.empty(output_words)?;
    let reference = Reference { shape, chains, input, decay, strength, vectors, state };
    Ok(Case {
        name: format!("delta-net {heads}x{}x{} rows={rows}", shape.key_width, shape.value_width),
        outputs: vec![(output.clone(), output_words), (state_buffer.clone(), state_words)],
        record: Box::new(move |commands, _| {
            DeltaNet {
                shape,
                tables: &tables,
                chains: &chain_table,
                state: &[Segment { buffer: &state_buffer, first_unit: 0, units }],
                input: &x,
                convolved: &convolved,
                decay: &a,
                strength: &b,
                output: &output,
                vectors: &vector_buffer,
                taps_at: 0,
                decay_rate_at: tap_words,
                decay_bias_at: tap_words + heads,
            }
            .record(commands)
        }),
        expected: Box::new(move |output, index| {
            (if output == 0 { reference.output(index) } else { reference.state(index) }, 2e-5)
        }),
        bytes: 8 * u64::from(state_words) + 12 * u64::from(rows * shape.channels()),
        flops: 7 * u64::from(rows) * u64::from(shape.matrix_words()),
    })
}
