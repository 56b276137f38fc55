//! Prints what the RX 6400's compiler makes of every GPU variant, and fails if a default one
//! spills registers. It needs Mesa's RADV driver but no card; scripts/rx6400-stats runs it.
//!
//! Arguments are words that a variant's name must hold. `--disassemble` prints its code too.

#[cfg(target_os = "linux")]
mod radv;

#[cfg(not(target_os = "linux"))]
fn main() -> Result<(), &'static str> {
    Err("RADV is a Linux driver")
}

#[cfg(target_os = "linux")]
fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (flags, words): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|word| word == "--disassemble");
    let compiler = radv::Compiler::open()?;
    println!("{}: static figures, for comparing variants; * marks a default\n", compiler.name);
    println!("  {:52} VGPRs spills    LDS waves instructions  in the loop, a multiply-add", "variant");
    let mut spilling = Vec::new();
    for shader in sluice::development::rx6400_shaders()? {
        if !words.iter().all(|word| shader.name.split([' ', ',']).any(|part| part == word)) {
            continue;
        }
        let compiled = compiler.compile(&shader.wgsl).map_err(|cause| format!("{}: {cause}", shader.name))?;
        let figure =
            |name| compiled.statistics.get(name).copied().ok_or(format!("the driver reports no {name}"));
        let spills = figure("Spilled VGPRs")? + figure("Spilled SGPRs")? + figure("Scratch size")?;
        let each = shader
            .loop_products
            .map(|products| longest_loop(&compiled.assembly) as f64 / f64::from(products));
        println!(
            "{} {:52} {:5} {spills:6} {:6} {:5} {:12}  {}",
            if shader.is_default { "*" } else { " " },
            shader.name,
            figure("VGPRs")?,
            figure("LDS size")?,
            figure("Subgroups per SIMD")?,
            figure("Instructions")?,
            each.map_or(String::new(), |each| format!("{each:.2}")),
        );
        if !flags.is_empty() {
            println!("{}", compiled.assembly);
        }
        spilling.extend((shader.is_default && spills > 0).then_some(shader.name));
    }
    if spilling.is_empty() {
        Ok(())
    } else {
        Err(format!("these defaults spill: {}", spilling.join("; ")).into())
    }
}

/// The most instructions between a label and a branch back to it.
#[cfg(target_os = "linux")]
fn longest_loop(assembly: &str) -> usize {
    let mut labels = std::collections::HashMap::new();
    let mut instructions = 0;
    let mut longest = 0;
    for line in assembly.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [] => {}
            [label] if label.ends_with(':') => _ = labels.insert(label.trim_end_matches(':'), instructions),
            [operation, ref operands @ ..] => {
                instructions += 1;
                if let Some(start) = operands
                    .first()
                    .and_then(|target| labels.get(target))
                    .filter(|_| operation.contains("branch"))
                {
                    longest = longest.max(instructions - start);
                }
            }
        }
    }
    longest
}
