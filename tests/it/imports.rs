//! Holds the source to docs/architecture.md: imports run downward, and never in a circle.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

type Module = Vec<String>;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// Each file's module and its text, without tests or comments.
fn sources(folder: PathBuf, module: &Module, found: &mut BTreeMap<Module, String>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let own = module.iter().cloned().chain((name != "mod").then(|| name.to_owned())).collect();
        if name.ends_with("tests") || name.starts_with("mock") || ["lib", "main"].contains(&name) {
            continue;
        } else if path.is_dir() {
            sources(path, &own, found);
        } else {
            let text = fs::read_to_string(path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            found.insert(own, code.lines().map(|line| line.split("//").next().unwrap()).collect());
        }
    }
}

/// Takes `a::{b, c::d}` from the text's start, and gives each whole path.
fn paths(text: &mut &str, mut path: Module) -> Vec<Module> {
    *text = text.trim_start();
    if let Some(rest) = text.strip_prefix('{') {
        *text = rest;
        let mut all = Vec::new();
        while !text.trim_start().starts_with('}') {
            all.extend(paths(text, path.clone()));
            *text = text[text.find([',', '}']).unwrap()..].trim_start_matches(',');
        }
        *text = &text.trim_start()[1..];
        return all;
    }
    let (name, rest) = text.split_at(text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap());
    match name {
        "crate" => path.clear(),
        "super" => _ = path.pop(),
        "self" => {}
        _ => path.push(name.into()),
    }
    *text = rest.strip_prefix("::").unwrap_or(rest);
    if rest.starts_with("::") { paths(text, path) } else { vec![path] }
}

/// For each file, the files that it names. A folder's own file names all of its files.
fn imports() -> BTreeMap<Module, BTreeSet<Module>> {
    let mut files = BTreeMap::new();
    sources(root().join("src"), &Vec::new(), &mut files);
    let imports_of = |(module, text): (&Module, &String)| {
        let starts = ["crate::", "super::"].into_iter().flat_map(|start| text.match_indices(start));
        let named =
            starts.filter(|(at, _)| !text[..*at].ends_with("::") && !text[..*at].ends_with("pub(in "));
        let named = named.flat_map(|(at, _)| paths(&mut &text[at..], module.clone()));
        let file_of = |path: Module| {
            (1..=path.len()).rev().map(|length| path[..length].to_vec()).find(|file| files.contains_key(file))
        };
        let children = files
            .keys()
            .filter(|file| file.split_last().is_some_and(|(_, parent)| parent == &module[..]))
            .cloned();
        (module.clone(), named.filter_map(file_of).chain(children).filter(|file| file != module).collect())
    };
    files.iter().map(imports_of).collect()
}

#[test]
fn a_module_imports_only_from_rows_below_its_own() {
    let page = fs::read_to_string(root().join("docs/architecture.md")).unwrap();
    let table =
        page.split("| Module |").nth(1).unwrap().lines().skip(2).take_while(|line| line.starts_with('|'));
    let rows = Vec::from_iter(table.map(|line| line.split('|').nth(1).unwrap()));
    let row_of = |module: &Module| {
        let row = rows.iter().position(|row| row.contains(&format!("`{}`", module[0])));
        row.unwrap_or_else(|| panic!("the table lacks {}", module[0]))
    };
    let mut upward = Vec::new();
    for (file, imports) in imports() {
        let wrong = imports.iter().filter(|other| other[0] != file[0] && row_of(other) <= row_of(&file));
        upward.extend(wrong.map(|other| format!("{} imports {}", file.join("::"), other.join("::"))));
    }
    assert!(upward.is_empty(), "{upward:#?}");
}

/// The shortest chain of imports that leads from a file back to it.
fn circle_through(start: &Module, imports: &BTreeMap<Module, BTreeSet<Module>>) -> Option<String> {
    let mut seen = BTreeSet::new();
    let mut chains = std::collections::VecDeque::from([(start, start.join("::"))]);
    while let Some((file, chain)) = chains.pop_front() {
        for next in imports[file].iter().filter(|next| seen.insert(*next)) {
            let longer = format!("{chain} -> {}", next.join("::"));
            if next == start {
                return Some(longer);
            }
            chains.push_back((next, longer));
        }
    }
    None
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let imports = imports();
    assert!(imports.len() > 200 && imports.values().map(BTreeSet::len).sum::<usize>() > 1000);
    let circles = Vec::from_iter(imports.keys().filter_map(|file| circle_through(file, &imports)));
    assert!(circles.is_empty(), "{circles:#?}");
}
