//! What the cost model predicts of a model's speed, and who does the work.

use serde::Serialize;

use crate::{
    backend::Upload,
    error::Result,
    plan::{Demand, Load, PassCost, Plan, Planner, Rates},
};

/// The first token is predicted for a prompt of the last of these.
const PROMPT_ROWS: [u32; 3] = [8, 64, 512];

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Pipe {
    Disk,
    Link,
    Gpu,
    Cpu,
}

#[derive(Serialize)]
pub struct Rows {
    pub rows: u32,
    #[serde(flatten)]
    pub cost: PassCost,
}

#[derive(Serialize)]
pub struct Forecast {
    pub predicted_tokens_per_second: f64,
    /// Once the weights are loaded, for the longest prompt of `passes`.
    pub predicted_first_token_seconds: f64,
    pub bottleneck: Pipe,
    /// What each pipe takes of a decoding pass.
    pub disk_seconds: f64,
    pub link_seconds: f64,
    pub gpu_seconds: f64,
    pub cpu_seconds: f64,
    pub upload: Upload,
    /// A token, and then prompts.
    pub passes: Vec<Rows>,
}

/// `plan` is for decoding, with at most `most_tokens` of context.
pub fn forecast(planner: &Planner, plan: &Plan, rates: &Rates, most_tokens: u32) -> Result<Forecast> {
    // An answer is on average well short of the room that it has.
    let token = planner.division(plan).predict(rates, Load::decoding(1, plan.demand.tokens / 4));
    let mut passes = vec![Rows { rows: 1, cost: token }];
    for rows in PROMPT_ROWS.into_iter().filter(|&rows| rows <= most_tokens) {
        let tokens = plan.demand.tokens.max(rows);
        let demand = Demand { rows, ..Demand::decoding(&planner.cache, tokens) };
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
    Ok(Forecast {
        predicted_tokens_per_second: 1.0 / token.seconds,
        predicted_first_token_seconds: passes[passes.len() - 1].cost.seconds,
        bottleneck: pipes.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map_or(Pipe::Gpu, |pipe| pipe.0),
        disk_seconds,
        link_seconds,
        gpu_seconds,
        cpu_seconds,
        upload: rates.gpu.as_ref().map_or(Upload::Mapped, |gpu| gpu.link.upload),
        passes,
    })
}
