//! Draws a token from a row of logits.

use std::{
    collections::{HashMap, VecDeque},
    hash::BuildHasher,
};

use crate::{
    checkpoint::Config,
    error::{Error, Result},
    random::{GOLDEN_RATIO, mix},
};

/// The noise spans less than this, so a token further below the best can never be drawn.
const NOISE_SPAN: f32 = 21.0;

/// How tokens are drawn. What is `None` comes from the model's generation_config.json.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// 0 always takes the most probable token.
    pub temperature: Option<f32>,
    /// Keeps so many of the most probable tokens; 0 keeps all.
    pub top_k: Option<u32>,
    /// Keeps the most probable tokens until they reach this probability together.
    pub top_p: Option<f32>,
    /// Keeps the tokens that are at least this share as probable as the best.
    pub min_p: Option<f32>,
    /// Divides the logits of tokens in the prompt or the answer; 1 does nothing.
    pub repeat_penalty: Option<f32>,
    /// Is subtracted from the logits of tokens in the answer.
    pub presence_penalty: Option<f32>,
    /// Is subtracted from a token's logit for each time that it is in the answer.
    pub frequency_penalty: Option<f32>,
    /// The penalties look at so many of the latest tokens. By default, at all.
    pub repeat_last_n: Option<u32>,
    /// The same seed gives the same answer. By default, a random one.
    pub seed: Option<u64>,
}

impl Sampling {
    /// Each setting by its flag's name.
    pub(crate) fn named(&self) -> [(&'static str, Option<String>); 9] {
        fn text(value: Option<impl ToString>) -> Option<String> {
            value.map(|value| value.to_string())
        }
        [
            ("temperature", text(self.temperature)),
            ("top-k", text(self.top_k)),
            ("top-p", text(self.top_p)),
            ("min-p", text(self.min_p)),
            ("repeat-penalty", text(self.repeat_penalty)),
            ("presence-penalty", text(self.presence_penalty)),
            ("frequency-penalty", text(self.frequency_penalty)),
            ("repeat-last-n", text(self.repeat_last_n)),
            ("seed", text(self.seed)),
        ]
    }

    pub(crate) fn from_config(config: &Config) -> Result<Self> {
        Ok(Self {
            temperature: Some(if config.flag("do_sample", false)? {
                config.get("temperature")?.unwrap_or(1.0)
            } else {
                0.0
            }),
            // vLLM's configs turn it off with -1.
            top_k: config.get::<i32>("top_k")?.map(|count| count.max(0) as u32),
            top_p: config.get("top_p")?,
            min_p: config.get("min_p")?,
            repeat_penalty: config.get("repetition_penalty")?,
            presence_penalty: config.get("presence_penalty")?,
            ..Self::default()
        })
    }

    pub(crate) fn check(&self) -> Result<()> {
        let ranges = [
            ("the temperature", self.temperature, 0.0..=100.0),
            ("top-p", self.top_p, 0.0..=1.0),
            ("min-p", self.min_p, 0.0..=1.0),
            ("the repeat penalty", self.repeat_penalty, 0.01..=100.0),
            ("the presence penalty", self.presence_penalty, -100.0..=100.0),
            ("the frequency penalty", self.frequency_penalty, -100.0..=100.0),
        ];
        for (name, value, range) in ranges {
            if let Some(value) = value.filter(|value| !range.contains(value)) {
                return Err(Error::InvalidInput(format!(
                    "{name} is {value}, but must be from {} to {}",
                    range.start(),
                    range.end()
                )));
            }
        }
        Ok(())
    }
}

pub struct Sampler {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    repeat_penalty: f32,
    presence_penalty: f32,
    seed: u64,
    frequency_penalty: f32,
    window: usize,
    /// The tokens in the window, each with whether it is the answer's.
    recent: VecDeque<(u32, bool)>,
    /// How often each of them is there, of the prompt and of the answer.
    counts: HashMap<u32, [u32; 2]>,
    /// Is added to these tokens' logits.
    pub bias: Vec<(u32, f32)>,
    position: u64,
}

impl Sampler {
    pub fn new(asked: &Sampling, model: &Sampling, prompt: &[u32]) -> Result<Self> {
        asked.check()?;
        // Asking for a filter of a model that decodes greedily means asking to sample.
        let filters = asked.top_k.is_some() || asked.top_p.is_some() || asked.min_p.is_some();
        let usual_temperature = model.temperature.filter(|&temperature| temperature > 0.0 || !filters);
        let mut sampler = Self {
            temperature: asked.temperature.or(usual_temperature).unwrap_or(1.0),
            top_k: asked.top_k.or(model.top_k).unwrap_or(0) as usize,
            top_p: asked.top_p.or(model.top_p).unwrap_or(1.0),
            min_p: asked.min_p.or(model.min_p).unwrap_or(0.0),
            repeat_penalty: asked.repeat_penalty.or(model.repeat_penalty).filter(|&p| p > 0.0).unwrap_or(1.0),
            presence_penalty: asked.presence_penalty.or(model.presence_penalty).unwrap_or(0.0),
            seed: asked.seed.unwrap_or_else(|| std::hash::RandomState::new().hash_one(0)),
            frequency_penalty: asked.frequency_penalty.unwrap_or(0.0),
            window: asked.repeat_last_n.map_or(usize::MAX, |count| count as usize),
            recent: VecDeque::new(),
            counts: HashMap::new(),
            bias: Vec::new(),
            position: prompt.len() as u64,
        };
        prompt.iter().for_each(|&token| sampler.remember(token, false));
        Ok(sampler)
    }

    fn has_penalties(&self) -> bool {
        self.repeat_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    fn remember(&mut self, token: u32, is_answer: bool) {
        if !self.has_penalties() {
            return;
        }
        self.recent.push_back((token, is_answer));
        self.counts.entry(token).or_default()[usize::from(is_answer)] += 1;
        if self.recent.len() > self.window
            && let Some((oldest, was_answer)) = self.recent.pop_front()
        {
            self.counts.entry(oldest).or_default()[usize::from(was_answer)] -= 1;
        }
    }

    /// The most probable token is the answer, so the logits need not be read.
    pub fn is_plain_greedy(&self) -> bool {
        self.temperature <= 0.0 && !self.has_penalties() && self.bias.is_empty()
    }

    pub fn accept(&mut self, token: u32) {
        self.remember(token, true);
        self.position += 1;
    }

    /// Adds Gumbel noise and takes the best. The noise is keyed by seed, position and token, so
    /// neither a batch nor a draft can change the draw.
    pub fn draw(&self, mut scores: Vec<f32>) -> u32 {
        for (&token, &[_, answered]) in self.counts.iter().filter(|(_, counts)| **counts != [0, 0]) {
            let Some(score) = scores.get_mut(token as usize) else { continue };
            *score = if *score < 0.0 { *score * self.repeat_penalty } else { *score / self.repeat_penalty };
            *score -=
                self.presence_penalty * answered.min(1) as f32 + self.frequency_penalty * answered as f32;
        }
        for &(token, bias) in &self.bias {
            scores.get_mut(token as usize).into_iter().for_each(|score| *score += bias);
        }
        let first_best = |best: (u32, f32), next: (u32, f32)| if next.1 > best.1 { next } else { best };
        let (best, top) = (0..).zip(scores.iter().copied()).fold((0, f32::MIN), first_best);
        if self.temperature <= 0.0 {
            return best;
        }
        let scaled = (0..).zip(scores).map(|(token, score)| (token, (score - top) / self.temperature));
        let candidates = self.filter(scaled.filter(|&(_, score)| score > -NOISE_SPAN).collect());
        let key = self.key(0);
        candidates
            .into_iter()
            .map(|(token, score)| (token, score + gumbel(key, token)))
            .fold((best, f32::MIN), first_best)
            .0
    }

    fn key(&self, ahead: u32) -> u64 {
        mix(self.seed).wrapping_add((self.position + u64::from(ahead)).wrapping_mul(GOLDEN_RATIO))
    }

    /// A drafter's logit with the noise that the draw so many tokens ahead will have, so that the
    /// drafter's luck is the model's.
    pub fn foresee(&self, ahead: u32, token: u32, logit: f32) -> f32 {
        logit + if self.temperature > 0.0 { self.temperature * gumbel(self.key(ahead), token) } else { 0.0 }
    }

    /// Top-k, then top-p, then min-p, as in transformers. The best score is 0.
    fn filter(&self, mut candidates: Vec<(u32, f32)>) -> Vec<(u32, f32)> {
        if self.top_k > 0 {
            keep_best(&mut candidates, self.top_k);
        }
        if self.top_p < 1.0 {
            keep_best(&mut candidates, usize::MAX);
            let weights = || candidates.iter().map(|(_, score)| f64::from(score.exp()));
            let mut missing = weights().sum::<f64>() * f64::from(self.top_p);
            let short = weights().take_while(|weight| {
                missing -= weight;
                missing > 0.0
            });
            candidates.truncate(short.count() + 1);
        }
        candidates.retain(|&(_, score)| score >= self.min_p.ln());
        candidates
    }
}

/// Leaves so many of the tokens, the highest score first.
pub fn keep_best(scores: &mut Vec<(u32, f32)>, count: usize) {
    let by_score = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    if count < scores.len() {
        scores.select_nth_unstable_by(count, by_score);
        scores.truncate(count);
        scores.shrink_to_fit();
    }
    scores.sort_unstable_by(by_score);
}

fn gumbel(key: u64, token: u32) -> f32 {
    let uniform = ((mix(mix(key).wrapping_add(token.into())) >> 40) as f64 + 0.5) / f64::from(1 << 24);
    -(-uniform.ln()).ln() as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 4] = [0.15, 0.5, 0.05, 0.3];

    /// How often each token is drawn, over many seeds.
    fn shares(asked: Sampling) -> Vec<f32> {
        let mut shares = vec![0.0; 4];
        for seed in 0..20_000 {
            let sampler =
                Sampler::new(&Sampling { seed: Some(seed), ..asked }, &Sampling::default(), &[]).unwrap();
            shares[sampler.draw(PROBABILITIES.map(f32::ln).into()) as usize] += 1.0 / 20_000.0;
        }
        shares
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let none = Sampling::default();
        for (asked, weights) in [
            (none, PROBABILITIES),
            (Sampling { temperature: Some(0.5), ..none }, PROBABILITIES.map(|p| p * p)),
            (Sampling { temperature: Some(0.0), ..none }, [0.0, 1.0, 0.0, 0.0]),
            (Sampling { top_k: Some(2), ..none }, [0.0, 0.5, 0.0, 0.3]),
            (Sampling { top_p: Some(0.85), ..none }, [0.15, 0.5, 0.0, 0.3]),
            (Sampling { top_p: Some(0.0), ..none }, [0.0, 1.0, 0.0, 0.0]),
            (Sampling { min_p: Some(0.4), ..none }, [0.0, 0.5, 0.0, 0.3]),
        ] {
            let total: f32 = weights.iter().sum();
            for (share, weight) in shares(asked).into_iter().zip(weights) {
                assert!(
                    (share - weight / total).abs() < 0.012 && (weight > 0.0 || share == 0.0),
                    "{asked:?}"
                );
            }
        }
    }

    #[test]
    fn the_repeat_penalty_covers_the_prompt_and_the_presence_penalty_does_not() {
        let greedy = Sampling { temperature: Some(0.0), ..Sampling::default() };
        let repeat = Sampler::new(&Sampling { repeat_penalty: Some(2.0), ..greedy }, &greedy, &[0]).unwrap();
        assert_eq!(
            (repeat.draw(vec![3.0, 2.0]), repeat.draw(vec![-2.0, -3.0]), repeat.draw(vec![5.0, 2.0])),
            (1, 1, 0)
        );
        let mut presence =
            Sampler::new(&Sampling { presence_penalty: Some(1.5), ..greedy }, &greedy, &[0]).unwrap();
        assert_eq!(presence.draw(vec![3.0, 2.0]), 0);
        presence.accept(0);
        assert_eq!(presence.draw(vec![3.0, 2.0]), 1);
    }

    #[test]
    fn the_frequency_penalty_grows_with_each_use_inside_the_window() {
        let asked = Sampling {
            temperature: Some(0.0),
            frequency_penalty: Some(0.6),
            repeat_last_n: Some(2),
            ..Sampling::default()
        };
        let mut sampler = Sampler::new(&asked, &asked, &[0, 0]).unwrap();
        let drawn = [0, 0, 1].map(|token| {
            sampler.accept(token);
            sampler.draw(vec![3.0, 1.9, 2.0])
        });
        assert_eq!(drawn, [0, 2, 0]);
        sampler.bias = vec![(1, 5.0)];
        assert_eq!(sampler.draw(vec![3.0, 1.9, 2.0]), 1);
    }
}
