//! The shapes of real models, for checkpoints of random weights.

use serde_json::{Map, Value};

/// By name, each as a config with no MTP head. Only a model that hashes n-grams names an end token, so a
/// benchmark hardly stops early. In the file, `layer_types` holds one period of the layers.
pub fn presets() -> Map<String, Value> {
    let mut presets: Map<String, Value> =
        serde_json::from_str(include_str!("presets.json")).expect("a test reads it");
    for whole in presets.values_mut() {
        let config = if whole.get("text_config").is_some() { &mut whole["text_config"] } else { whole };
        let layers = config["num_hidden_layers"].as_u64().unwrap_or(0) as usize;
        if let Some(Value::Array(kinds)) = config.get_mut("layer_types") {
            *kinds = kinds.iter().cycle().take(layers).cloned().collect();
        }
    }
    presets
}
