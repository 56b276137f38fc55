//! What naga makes of every variant for the compilers that Linux does not have.

use std::collections::HashSet;

use naga::{back, valid};

use super::catalogue::{catalogue, rx6400};
use crate::backend::gpu::{
    capabilities::Capabilities,
    variant::{SHADERS, Variant},
};

struct Parsed {
    wgsl: String,
    module: naga::Module,
    info: valid::ModuleInfo,
}

impl Parsed {
    fn new(variant: &Variant, allowed: valid::Capabilities) -> Self {
        let wgsl = variant.wgsl().unwrap();
        let module = naga::front::wgsl::parse_str(&wgsl)
            .unwrap_or_else(|error| panic!("{}", error.emit_to_string(&wgsl)));
        let info = valid::Validator::new(valid::ValidationFlags::all(), allowed).validate(&module);
        Self { info: info.unwrap_or_else(|error| panic!("{variant:?}: {error:?}")), module, wgsl }
    }

    fn hlsl(&self, shader_model: back::hlsl::ShaderModel) -> String {
        let options = back::hlsl::Options { shader_model, ..Default::default() };
        let mut hlsl = String::new();
        back::hlsl::Writer::new(&mut hlsl, &options, &Default::default())
            .write(&self.module, &self.info, None)
            .unwrap();
        hlsl
    }

    fn msl(&self) -> String {
        let options = back::msl::Options { lang_version: (3, 0), ..Default::default() };
        let (msl, info) =
            back::msl::write_string(&self.module, &self.info, &options, &Default::default()).unwrap();
        assert!(info.entry_point_names.iter().all(Result::is_ok), "{:?}", info.entry_point_names);
        msl
    }

    /// For each builtin that the shader reads, what a translation must contain.
    fn builtins(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let translations = [
            ("workgroup_id", "SV_GroupID", "[[threadgroup_position_in_grid]]"),
            ("global_invocation_id", "SV_DispatchThreadID", "[[thread_position_in_grid]]"),
            ("local_invocation_index", "SV_GroupIndex", "[[thread_index_in_threadgroup]]"),
            ("subgroup_id", " / WaveGetLaneCount()", "[[simdgroup_index_in_threadgroup]]"),
            ("subgroup_size", " = WaveGetLaneCount()", "[[threads_per_simdgroup]]"),
            ("subgroup_invocation_id", " = WaveGetLaneIndex()", "[[thread_index_in_simdgroup]]"),
        ];
        let is_read = |name: &str| self.wgsl.contains(&format!("@builtin({name})"));
        translations.into_iter().filter(move |row| is_read(row.0)).map(|row| (row.1, row.2))
    }
}

/// Direct3D refuses an entry point that has an input with no semantic.
fn inputs_without_semantics(hlsl: &str) -> Vec<&str> {
    let after = |start: &str, end: char| hlsl.split_once(start).and_then(|(_, rest)| rest.split(end).next());
    let mut unbound = Vec::new();
    for argument in after("void main(", ')').unwrap().split(',').map(str::trim) {
        let Some((kind, _)) = argument.split_once(' ').filter(|_| !argument.contains(": SV_")) else {
            continue;
        };
        let members = after(&format!("struct {kind} {{"), '}').unwrap_or(argument).split(';');
        unbound
            .extend(members.map(str::trim).filter(|member| !member.is_empty() && !member.contains(": SV_")));
    }
    unbound
}

#[test]
fn every_variant_translates_to_spirv_msl_and_hlsl_with_its_builtins() {
    let plain = Capabilities { subgroups: false, half: false, ..rx6400() };
    let apple = Capabilities { subgroup_sizes: (4, 64), matrix_side: Some(8), ..rx6400() };
    let nvidia = Capabilities { subgroup_sizes: (32, 32), matrix_side: Some(16), ..rx6400() };
    let mut translated = HashSet::new();
    for capabilities in [plain, apple, nvidia] {
        for entry in
            catalogue(&capabilities).into_iter().filter(|entry| translated.insert(entry.variant.clone()))
        {
            let name = &entry.name;
            let shader = Parsed::new(&entry.variant, valid::Capabilities::all());
            let spirv = back::spv::Options { lang_version: (1, 6), ..Default::default() };
            back::spv::write_vec(&shader.module, &shader.info, &spirv, None).expect(name);
            // Metal's matrices are 8 by 8, and Direct3D has none.
            let is_cooperative = name.contains("cooperative");
            if !is_cooperative || capabilities.matrix_side == Some(8) {
                let msl = shader.msl();
                assert!(shader.builtins().all(|(_, attribute)| msl.contains(attribute)), "{name}: {msl}");
                assert_eq!(
                    msl.contains("simd_shuffle_xor"),
                    shader.wgsl.contains("subgroupShuffleXor"),
                    "{name}"
                );
                assert_eq!(msl.contains("simdgroup_multiply_accumulate"), is_cooperative, "{name}");
            }
            if !is_cooperative {
                let model = if capabilities.subgroups {
                    back::hlsl::ShaderModel::V6_2
                } else {
                    back::hlsl::ShaderModel::V5_1
                };
                let hlsl = shader.hlsl(model);
                assert!(shader.builtins().all(|(call, _)| hlsl.contains(call)), "{name}: {hlsl}");
                assert_eq!(inputs_without_semantics(&hlsl), [""; 0], "{name}");
                assert!(
                    capabilities.subgroups || !hlsl.contains("Wave"),
                    "{name}: FXC has no wave operations"
                );
            }
        }
    }
    for (shader, _) in SHADERS.iter().filter(|shader| !shader.0.contains('/')) {
        assert!(
            translated.iter().any(|variant| variant.shader == *shader),
            "{shader} is not in the catalogue"
        );
    }
}

#[test]
fn a_builtin_that_naga_loses_is_noticed() {
    let wgsl = "struct At { @builtin(workgroup_id) workgroup: vec3<u32>, @builtin(subgroup_size) size: u32 }
        @compute @workgroup_size(1) fn main(at: At) {}";
    let module = naga::front::wgsl::parse_str(wgsl).unwrap();
    let info =
        valid::Validator::new(valid::ValidationFlags::all(), valid::Capabilities::all()).validate(&module);
    let shader = Parsed { wgsl: wgsl.into(), info: info.unwrap(), module };
    assert_eq!(inputs_without_semantics(&shader.hlsl(back::hlsl::ShaderModel::V6_2)), ["uint size"]);
}

#[test]
fn every_baseline_needs_no_optional_feature() {
    let with_everything = Capabilities { matrix_side: Some(16), ..rx6400() };
    let software = Capabilities { kind: crate::backend::gpu::CardKind::Software, ..rx6400() };
    let variants = [with_everything, software].into_iter().flat_map(|capabilities| catalogue(&capabilities));
    for baseline in HashSet::<_>::from_iter(variants.map(|entry| entry.variant.as_baseline())) {
        Parsed::new(&baseline, valid::Capabilities::default());
    }
}
