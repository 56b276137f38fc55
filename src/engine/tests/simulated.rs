//! The real scheduler and forward loop at real models' shapes, over back ends that only keep a clock.
//!
//! `cargo test --lib simulated -- --nocapture` prints the figures.

use super::*;
use crate::{
    backend::{
        Kernel, Precision, Processor, Upload,
        simulated::{Costs, Machine, Totals},
    },
    draft::{DraftPolicy, Drafter, Limits, Query, RequestId, Speculation, Tree},
    plan::{Demand, KernelRates, Load, Planner, Rates, Settings, Sheet, imagined},
    runtime::Runtime,
    scheduler::{Policy, Scheduler},
    size::GIB,
    trace::Counts,
};

const PROMPT_TOKENS: usize = 512;
/// Of each drafted token, once the one before it is right. The drafter itself costs nothing.
const CHANCE: f64 = 0.7;
const DRAFT_SIZES: [u32; 4] = [0, 3, 7, 15];

struct Chain;

impl Drafter for Chain {
    fn propose(&mut self, queries: &[Query], limits: Limits) -> crate::Result<Vec<Tree>> {
        let chain = |_| {
            let mut tree = Tree::default();
            (0..limits.nodes).fold(None, |parent, _| Some(tree.add(parent, 1, CHANCE as f32)));
            tree
        };
        Ok(queries.iter().map(chain).collect())
    }

    fn forget(&mut self, _: RequestId) {}
}

fn tokens_a_pass(drafted: u32) -> f64 {
    (0..=drafted as i32).map(|depth| CHANCE.powi(depth)).sum()
}

fn kernel_seconds(rates: &KernelRates, kernel: &Kernel) -> f64 {
    let seconds = match kernel {
        Kernel::Product(product) => {
            let layout = product.tile.layout;
            rates.product_seconds(
                layout.format,
                layout.rows.len() as f64 * f64::from(layout.cols),
                product.tokens.into(),
            )
        }
        Kernel::Attention(attention) => {
            let (shape, rows) = (attention.cache.shape, attention.cache.rows);
            let values = 2.0 * f64::from(rows.keys_end) * f64::from(shape.head_width);
            rates.cache_seconds(
                2.0 * values * f64::from(shape.kv_heads),
                values * f64::from(shape.heads * rows.rows),
            )
        }
        Kernel::DeltaNet(net) => {
            let words = f64::from(net.shape.matrix_words());
            rates.cache_seconds(8.0 * words, 4.0 * words * f64::from(net.chains.steps))
        }
        _ => 0.0,
    };
    seconds + rates.dispatch_seconds
}

/// The average of some passes.
struct Pass {
    seconds: f64,
    /// From the back ends' own totals: the GPU's queue, or the chain of work that waits for each other.
    critical_seconds: f64,
    /// In which the host records and submits. The presets have no figure for it, so it is in neither.
    host_seconds: f64,
    predicted_seconds: f64,
    counts: Counts,
    passes: u64,
}

struct Simulation {
    engine: Engine,
    machine: Arc<Machine>,
    rates: Rates,
}

impl Simulation {
    /// It answers one prompt to load the weights, and gives the pass of a second.
    fn start(model: &Planner, sheet: &Sheet, precision: Precision, cpu_share: Option<f64>) -> (Self, Pass) {
        let rates = sheet.rates_at(precision);
        let gpu = rates.gpu.clone().unwrap();
        let kernels = [gpu.kernels, rates.cpu.clone()];
        let machine = Machine::new(Costs {
            kernel_seconds: Box::new(move |processor, kernel| {
                kernel_seconds(&kernels[processor as usize], kernel)
            }),
            link_bytes_per_second: gpu.link.bytes_per_second,
            ram_bytes_per_second: rates.ram_bytes_per_second,
            copied_bytes_per_second: gpu.link.copied_bytes_per_second,
            pinnable_bytes: gpu.link.pinnable_bytes,
            hand_over_seconds: gpu.hand_over_seconds,
        });
        let settings = Settings { cpu_share, upload: Some(Upload::Imported), ..Settings::default() };
        let mut planner = Planner { machine: sheet.machine(&settings), settings, ..model.clone() };
        if planner.needs_rates_for_help(false, 4096) {
            planner.take_best_help(vec![rates.clone()], 1024).unwrap();
        }
        let runtime = Runtime::new(&machine.device(Processor::Main), Default::default(), planner).unwrap();
        let runtime = runtime.with_helper(machine.device(Processor::Helper)).unwrap();
        let policy =
            Policy { most_running: 1, keeps_prefixes: false, paces_prefill: false, least_tokens: 1024 };
        // Only its tokenizer is used.
        let mut model = Model::locate(fixture(FLOAT).to_str().unwrap(), &Options::default()).unwrap();
        model.context = 1024;
        let scheduler = Scheduler::new(runtime, policy, None, None);
        let mut engine = Engine {
            model: Arc::new(model),
            scheduler,
            load_seconds: 0.0,
            submitted: 0,
            unreported: Vec::new(),
        };

        let ask = |engine: &mut Engine, max_tokens| {
            let request = request(&fixture(FLOAT), 5, max_tokens);
            let mut encoded = engine.model.encode_text(&request).unwrap();
            encoded.ids = vec![max_tokens as u32; PROMPT_TOKENS];
            engine.enqueue(&request, encoded).unwrap();
            measure(engine, &machine, &rates, 1, Load::prompt(PROMPT_TOKENS as u32))
        };
        ask(&mut engine, 1);
        let prompt = ask(&mut engine, 400);
        (Self { engine, machine, rates }, prompt)
    }

    fn decode(&mut self, drafted: u32) -> Pass {
        let policy = DraftPolicy::new(false, 0.0);
        self.engine.scheduler.speculation =
            (drafted > 0).then(|| Speculation::new("chain", Box::new(Chain), Some(drafted), policy));
        let load = Load::decoding(1 + drafted, PROMPT_TOKENS as u32);
        // The first passes may follow a new plan.
        measure(&mut self.engine, &self.machine, &self.rates, 2, load);
        measure(&mut self.engine, &self.machine, &self.rates, 4, load)
    }
}

fn measure(engine: &mut Engine, machine: &Machine, rates: &Rates, passes: u64, load: Load) -> Pass {
    let (before, counts) = (machine.totals(), engine.runtime().counts());
    (0..passes).for_each(|_| engine.advance(&mut |_, _| {}).unwrap());
    let each = |total: fn(&Totals) -> f64| (total(&machine.totals()) - total(&before)) / passes as f64;
    let queue = each(|all| all.link + all.gpu);
    let chain = each(|all| all.gpu - all.gpu_experts + all.hand_overs)
        + each(|all| all.cpu).max(each(|all| all.gpu_experts));
    Pass {
        seconds: each(|all| all.now),
        critical_seconds: queue.max(chain),
        host_seconds: each(|all| all.host),
        predicted_seconds: engine.runtime().division().unwrap().predict(rates, load).seconds,
        counts: engine.runtime().counts().since(&counts),
        passes,
    }
}

/// Gives the passes of `auto`: the prompt, and then each size of draft.
fn compare(name: &str, model: &Planner, sheet: &Sheet, precision: Precision) -> Vec<Pass> {
    println!("{name}, {}, {precision:?}; simulated, for a prompt and {DRAFT_SIZES:?} drafted", sheet.name);
    let tokens = Vec::from_iter([PROMPT_TOKENS as f64].into_iter().chain(DRAFT_SIZES.map(tokens_a_pass)));
    let [auto, fixed, link] =
        [("auto", None), ("fixed split", Some(1.0)), ("link alone", Some(0.0))].map(|(how, share)| {
            let (mut simulation, prompt) = Simulation::start(model, sheet, precision, share);
            let passes = Vec::from_iter(
                [prompt].into_iter().chain(DRAFT_SIZES.map(|drafted| simulation.decode(drafted))),
            );
            let rates =
                Vec::from_iter(tokens.iter().zip(&passes).map(|(tokens, pass)| tokens / pass.seconds));
            println!("  {how}: {rates:.2?} tokens a second");
            passes
        });
    let ratios = |ratio: fn(&Pass) -> f64| Vec::from_iter(auto.iter().map(ratio));
    let over_path = ratios(|pass| (pass.seconds - pass.host_seconds) / pass.critical_seconds);
    println!(
        "  auto over its critical path: {over_path:.2?}; with the host's time {:.2?}; predicted over true {:.2?}",
        ratios(|pass| pass.seconds / pass.critical_seconds),
        ratios(|pass| pass.predicted_seconds / pass.seconds),
    );
    let Counts { hand_overs, gpu_waits, upload_bytes, .. } = auto[1].counts;
    let [hand_overs, gpu_waits, upload_bytes] =
        [hand_overs, gpu_waits, upload_bytes].map(|count| count / auto[1].passes);
    println!(
        "  a token: {hand_overs} hand-overs, {gpu_waits} waits, {upload_bytes} bytes of weights over the link"
    );

    let layers = model.program.layers() as u64;
    assert!(hand_overs <= 2 * layers && gpu_waits <= layers + 1);
    assert!(over_path.iter().all(|&ratio| ratio <= 1.15));
    for ((auto, fixed), link) in auto.iter().zip(fixed).zip(link) {
        assert!(auto.seconds <= 1.1 * fixed.seconds.min(link.seconds));
        assert!((auto.predicted_seconds / auto.seconds - 1.0).abs() <= 0.25);
    }
    auto
}

fn sheet(name: &str) -> Sheet {
    Sheet::find(name).unwrap()
}

#[test]
fn dense_models_decode_without_the_link_and_draft_with_it() {
    let cases = [("27B", imagined::qwen_27b(0), "rx6400"), ("70B", imagined::llama_70b(0), "rtx3070")];
    for (name, model, machine) in cases {
        for precision in [Precision::Exact, Precision::Fast] {
            let passes = compare(name, &model, &sheet(machine), precision);
            let [prompt, token, .., drafts] = &passes[..] else { panic!() };
            assert!(
                prompt.counts.cpu_bytes < prompt.counts.upload_bytes / 3 && token.counts.upload_bytes == 0
            );
            assert!(drafts.counts.cpu_bytes > 0 && drafts.counts.upload_bytes > 0);
        }
    }
}

#[test]
fn a_mixtures_misses_are_computed_beside_its_hits() {
    let model = imagined::qwen_30b_a3b(0);
    for machine in ["rx6400", "rtx3070"] {
        for precision in [Precision::Exact, Precision::Fast] {
            let counts = compare("30B-A3B", &model, &sheet(machine), precision)[1].counts;
            assert!(counts.upload_bytes < counts.cpu_bytes / 20);
        }
    }
}

#[test]
fn slow_hand_overs_and_little_pinned_memory_get_sensible_plans() {
    let mut slow = sheet("rx6400");
    slow.name += ", hand-overs of 1.7 ms";
    slow.rates.gpu.as_mut().unwrap().hand_over_seconds = 1.7e-3;
    let mut unpinned = sheet("rx6400");
    unpinned.name += ", 1 GiB pinned";
    unpinned.rates.gpu.as_mut().unwrap().link.pinnable_bytes = GIB;
    let dense = imagined::qwen_27b(0);
    let token = &compare("27B", &dense, &slow, Precision::Exact)[1];
    assert!(token.counts.gpu_waits <= 4 * token.passes);
    compare("27B", &dense, &unpinned, Precision::Exact);
    compare("30B-A3B", &imagined::qwen_30b_a3b(0), &slow, Precision::Exact);
}

#[test]
fn a_machine_whose_cpu_cannot_help_is_left_to_its_gpu() {
    let sheet = sheet("m2");
    let mut planner = Planner { machine: sheet.machine(&Settings::default()), ..imagined::llama_70b(0) };
    assert!(planner.needs_rates_for_help(false, 4096));
    planner.take_best_help(vec![sheet.rates], 1024).unwrap();
    assert!(!planner.plan(&Demand::decoding(&planner.cache, 1024), None).unwrap().is_helped);
}
