//! What the cost model predicts of a model's speed, and who does the work.

use serde::Serialize;

use crate::{
    backend::Upload,
    error::Result,
    plan::{Demand, Load, PassCost, Plan, Planner, Rates},
};

/// Unless a length is given, the first token is predicted for a prompt of the last of these.
const PROMPT_ROWS: [u32; 3] = [8, 64, 512];

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Pipe {
    Disk,
    Link,
    Gpu,
    Cpu,
}

#[derive(Clone, Debug, Serialize)]
pub struct Rows {
    pub rows: u32,
    #[serde(flatten)]
    pub cost: PassCost,
}

#[derive(Clone, Debug, Serialize)]
pub struct Prediction {
    pub bottleneck: Pipe,
    /// What each pipe takes of a decoding pass.
    pub disk_seconds: f64,
    pub link_seconds: f64,
    pub gpu_seconds: f64,
    pub cpu_seconds: f64,
    pub upload: Upload,
    /// A decoding pass, and then prompts.
    pub passes: Vec<Rows>,
}

/// Requests of one size that run together.
#[derive(Clone, Copy)]
pub struct Requests {
    pub count: u32,
    pub prompt_tokens: Option<u32>,
    /// The room that each has in the cache.
    pub tokens: u32,
    /// The model's context.
    pub most_tokens: u32,
}

impl Requests {
    pub fn demand(&self, planner: &Planner) -> Demand {
        Demand::decoding_together(&planner.cache, self.tokens, self.count)
    }

    pub fn decoding(&self, plan: &Plan) -> Load {
        let rows = self.count.min(plan.capacity.logit_rows);
        // An answer is on average well short of the room that it has.
        let context = self.prompt_tokens.unwrap_or(0).max(self.tokens / 4);
        Load { sequences: rows, ..Load::decoding(rows, context) }
    }

    fn prompt_lengths(&self) -> impl Iterator<Item = u32> {
        let limit = self.prompt_tokens.unwrap_or(self.most_tokens + 1);
        PROMPT_ROWS.into_iter().filter(move |&rows| rows < limit).chain(self.prompt_tokens)
    }
}

impl Prediction {
    /// `plan` is for decoding.
    pub fn of(planner: &Planner, plan: &Plan, rates: &Rates, requests: Requests) -> Result<Self> {
        let load = requests.decoding(plan);
        let token = planner.division(plan).predict(rates, load);
        let mut passes = vec![Rows { rows: load.rows, cost: token }];
        for rows in requests.prompt_lengths() {
            let longer = Requests { tokens: requests.tokens.max(rows), ..requests };
            let demand = Demand { rows, ..longer.demand(planner) };
            let plan = match planner.plan(&demand, Some(&plan.partition())) {
                Err(error) if error.is_lack_of_memory() => break,
                plan => plan?,
            };
            let count = rows.div_ceil(plan.capacity.rows);
            let load = Load { rows: rows.div_ceil(count), ..Load::prompt(rows) };
            let each = planner.division(&plan).predict(rates, load);
            let mut cost = PassCost::default();
            (0..count).for_each(|_| cost.add(&each));
            passes.push(Rows { rows, cost });
        }
        let PassCost { disk_seconds, link_seconds, gpu_seconds, cpu_seconds, .. } = token;
        let pipes = [
            (Pipe::Disk, disk_seconds),
            (Pipe::Link, link_seconds),
            (Pipe::Gpu, gpu_seconds),
            (Pipe::Cpu, cpu_seconds),
        ];
        Ok(Self {
            bottleneck: pipes.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map_or(Pipe::Gpu, |pipe| pipe.0),
            disk_seconds,
            link_seconds,
            gpu_seconds,
            cpu_seconds,
            upload: rates.gpu.as_ref().map_or(Upload::Mapped, |gpu| gpu.link.upload),
            passes,
        })
    }

    pub fn tokens_per_second(&self) -> f64 {
        f64::from(self.passes[0].rows) / self.passes[0].cost.seconds
    }

    pub fn longest_prompt(&self) -> &Rows {
        &self.passes[self.passes.len() - 1]
    }
}
