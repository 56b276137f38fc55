//! Puts an adapter's products beside those of a program.

use std::collections::BTreeSet;

use rayon::prelude::*;

use super::{
    experts,
    factors::{Factors, FactorsByModule, Loaded, expect_shape, in_memory, key, misfit, rows_of},
    stored::EMBEDDING,
};
use crate::{
    checkpoint::{FileReader, Tensor, Tensors},
    error::Result,
    program::{
        Combine, Life, Lookup, Mapping, MatrixId, Op, Operand, Program, Routed, Stage, Transform, VectorId,
        Weight,
    },
};

struct Rewriter<'a> {
    program: &'a mut Program,
    tensors: &'a mut Tensors,
    factors: FactorsByModule,
    /// Fused projections use theirs more than once.
    used: BTreeSet<String>,
    /// The program's, as they were.
    matrices: Vec<Weight>,
    experts: Vec<Weight>,
    added_tensors: usize,
}

pub fn adapt(program: &mut Program, factors: FactorsByModule, tensors: &mut Tensors) -> Result<()> {
    let mut stages = std::mem::take(&mut program.stages);
    let mut head = program.head.clone();
    let [matrices, experts] = [&mut program.matrices, &mut program.experts].map(std::mem::take);
    let mut rewriter =
        Rewriter { program, tensors, factors, used: BTreeSet::new(), matrices, experts, added_tensors: 0 };
    let opening = rewriter.embedding()?;
    stages.iter_mut().chain([&mut head]).try_for_each(|stage| rewriter.stage(stage))?;
    stages[0].ops.splice(0..0, opening);
    let is_idle = |module: &str| rewriter.program.idle_modules.iter().any(|idle| key(idle) == module);
    if let Some((_, left)) =
        rewriter.factors.iter().find(|(module, _)| !rewriter.used.contains(*module) && !is_idle(module))
    {
        return Err(misfit(&left.down, "adapts a module that the model does not have"));
    }
    (program.stages, program.head) = (stages, head);
    Ok(())
}

impl Rewriter<'_> {
    /// Gives a tensor a name of its own among the model's.
    fn weight(&mut self, tensor: &Tensor) -> Result<Weight> {
        self.added_tensors += 1;
        let name = format!("adapter {}: {}", self.added_tensors, tensor.name);
        self.tensors.add(vec![Tensor { name: name.clone(), ..tensor.clone() }])?;
        let shape = Vec::from_iter(tensor.shape.iter().map(|&size| size as u32));
        Ok(Weight { is_sensitive: true, ..Weight::whole(name, &shape) })
    }

    fn embedding(&mut self) -> Result<Option<Op>> {
        let Some(factors) = self.factors.remove(EMBEDDING) else { return Ok(None) };
        if let Some(magnitudes) = &factors.magnitudes {
            return Err(magnitudes
                .fault("is DoRA on the embedding, which is not implemented; merge the adapter with PEFT"));
        }
        let [tokens, rank] = [self.program.embedding.row_count(), factors.rank];
        expect_shape(&factors.down, [rank, tokens])?;
        expect_shape(&factors.up, [self.program.embedding.cols(), rank])?;
        let table =
            self.weight(&Loaded::read(&factors.down)?.pick([tokens, rank], |token, place| [place, token]))?;
        let output = self.program.activation("adapter's embedding", rank, Life::Kept);
        let scale = factors.scale * self.program.embedding_scale;
        self.program.lookups.push(Lookup { table, ngrams: None, scale, output, stage: 0 });
        let up = self.weight(&factors.up)?;
        self.program.matrices.push(up);
        Ok(Some(Op::linear(output, MatrixId(0), self.program.input, Combine::Add)))
    }

    fn stage(&mut self, stage: &mut Stage) -> Result<()> {
        for op in std::mem::take(&mut stage.ops) {
            let Op::Linear { matrix, output, groups, .. } = op else {
                stage.ops.push(op);
                continue;
            };
            let weight = self.matrices[matrix.0].clone();
            let is_tied_head = output == self.program.logits && weight.name == self.program.embedding.name;
            let module =
                if is_tied_head { "lm_head".into() } else { key(weight.name.trim_end_matches(".weight")) };
            let mut factors = self.factors.get(&module).cloned();
            self.used.insert(module);
            if let Some(Factors { up, magnitudes, rank, .. }) = &mut factors {
                expect_shape(up, [weight.stored_shape[..weight.row_axes].iter().product(), *rank])?;
                *up = rows_of(up, weight.rows.clone());
                *magnitudes = magnitudes.as_ref().map(|all| rows_of(all, weight.rows.clone()));
            }
            let first = self.program.matrices.len();
            let matrices = self.beside(factors.as_ref(), weight.clone(), groups)?;
            self.program.matrices.extend(matrices);
            let lengths = factors.as_ref().map_or(Ok(None), |factors| self.dora_factors(factors, &weight))?;
            stage.ops.extend(self.ops(op, first, factors.as_ref(), lengths));
        }
        stage.routed.as_mut().map_or(Ok(()), |routed| self.routed(routed))
    }

    fn routed(&mut self, routed: &mut Routed) -> Result<()> {
        let old = routed.clone();
        let mut by_place = Vec::new();
        for (place, matrix) in old.matrices(0).enumerate() {
            by_place.push(experts::take(&mut self.factors, &old, place, &self.experts[matrix.0])?);
        }
        routed.first_matrix = self.program.experts.len();
        for expert in 0..old.router.count as usize {
            for (matrix, factors) in old.matrices(expert).zip(&by_place) {
                let matrices =
                    self.beside(factors.as_ref().map(|all| &all[expert]), self.experts[matrix.0].clone(), 1)?;
                self.program.experts.extend(matrices);
            }
        }
        routed.ops.clear();
        for op in old.ops {
            let factors = op.matrix().and_then(|matrix| Some(&by_place[matrix.0].as_ref()?[0]));
            let ops = self.ops(op, routed.matrices_each(), factors, None);
            routed.ops.extend(ops);
        }
        Ok(())
    }

    /// The matrices of an adapted product. The base's comes last, as a head's must.
    fn beside(&mut self, factors: Option<&Factors>, base: Weight, groups: u32) -> Result<Vec<Weight>> {
        let Some(Factors { down, up, rank, .. }) = factors else { return Ok(vec![base]) };
        expect_shape(down, [groups * rank, base.cols()])?;
        expect_shape(up, [base.row_count(), *rank])?;
        Ok(vec![self.weight(down)?, self.weight(up)?, base])
    }

    /// What takes the place of an operation whose matrices are now numbered from `first`.
    fn ops(&mut self, op: Op, first: usize, factors: Option<&Factors>, lengths: Option<VectorId>) -> Vec<Op> {
        let Op::Linear { input, output, bias, combine, groups, .. } = op else { return vec![op] };
        let linear = |place, [input, output]: [_; 2], bias, combine| Op::Linear {
            input,
            output,
            matrix: MatrixId(first + place),
            bias,
            combine,
            groups,
        };
        let Some(factors) = factors else { return vec![linear(0, [input, output], bias, combine)] };
        let width = self.program.width(output);
        let low = self.program.activation("adapter's rank", groups * factors.rank, Life::Chunk);
        let can_add_in_place = matches!(combine, Combine::Replace | Combine::Add) && lengths.is_none();
        let sum =
            if can_add_in_place { output } else { self.program.activation("adapted", width, Life::Chunk) };
        let mut ops = vec![
            linear(0, [input, low], None, Combine::Replace),
            Op::Map {
                input: Operand::Output,
                output: low,
                mapping: Mapping::copy(groups * factors.rank).scaled(factors.scale),
            },
            linear(1, [low, sum], None, if can_add_in_place { combine } else { Combine::Replace }),
            linear(2, [input, sum], bias.filter(|_| lengths.is_none()), Combine::Add),
        ];
        let map = |input, output, combine| Op::Map {
            input,
            output,
            mapping: Mapping::copy(width).combined(combine),
        };
        if let Some(lengths) = lengths {
            ops.push(map(Operand::Vector(lengths), sum, Combine::Multiply));
            ops.extend(bias.map(|bias| map(Operand::Vector(bias), sum, Combine::Add)));
        }
        ops.extend((!can_add_in_place).then(|| map(Operand::Rows(sum), output, combine)));
        ops
    }

    /// DoRA scales each row of the adapted matrix to its magnitude. Finding the rows' lengths reads all of them.
    fn dora_factors(&mut self, factors: &Factors, base: &Weight) -> Result<Option<VectorId>> {
        const TASK_ROWS: usize = 64;
        let Some(magnitudes) = &factors.magnitudes else { return Ok(None) };
        let mut scales = Loaded::read(magnitudes)?.values;
        let [down, up] = [Loaded::read(&factors.down)?.values, Loaded::read(&factors.up)?.values];
        let stored =
            self.tensors.matrix(&base.name, &base.stored_shape, base.row_axes, &mut FileReader::default())?;
        let (cols, rank) = (base.cols() as usize, factors.rank as usize);
        let readable = if self.tensors.headers_only { &mut [] } else { &mut scales[..] };
        let tasks = readable.par_chunks_mut(TASK_ROWS).zip(up.par_chunks(TASK_ROWS * rank)).enumerate();
        tasks.try_for_each_init(FileReader::default, |files, (task, (scales, up))| -> Result<()> {
            let first = base.rows.start + (task * TASK_ROWS) as u32;
            let mut rows = stored.decode(first..first + scales.len() as u32, files)?;
            for ((row, up), scale) in rows.chunks_mut(cols).zip(up.chunks(rank)).zip(scales) {
                for (up, down) in up.iter().zip(down.chunks(cols)) {
                    row.iter_mut().zip(down).for_each(|(weight, down)| *weight += factors.scale * up * down);
                }
                *scale /= row.iter().map(|weight| weight * weight).sum::<f32>().sqrt();
            }
            Ok(())
        })?;
        let weight =
            self.weight(&in_memory(magnitudes.name.clone(), vec![scales.len() as u64], scales.into_iter()))?;
        self.program.vectors.push((weight, Transform::None));
        Ok(Some(VectorId(self.program.vectors.len() - 1)))
    }
}
