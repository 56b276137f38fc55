use crate::checkpoint::Config;
use std::path::Path;

use super::preprocess::Preprocessor;
use crate::media::{Media, resize};

fn preprocessor() -> Preprocessor {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/fixtures/qwen3_5-vision");
    Preprocessor::read(&folder, &Config::new(&folder, Default::default()), "image", 16).unwrap()
}

#[test]
fn resized_pixels_are_within_two_steps_of_transformers() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/pictures");
    for name in [
        "wide.png",
        "small.webp",
        "turned.png",
        "transparent.png",
        "grey.png",
        "palette.png",
        "photograph.jpg",
    ] {
        let Media::Image(still) = Media::image_file(&folder.join(name)).unwrap() else { unreachable!() };
        let size = preprocessor().size(name, still.size().unwrap(), 1, u64::MAX).unwrap();
        let ours = resize(&still.decode().unwrap(), size);
        let theirs =
            image::open(folder.join("resized").join(name).with_extension("png")).unwrap().into_rgb8();
        assert_eq!(ours.dimensions(), theirs.dimensions(), "{name}");
        let worst = ours.iter().zip(theirs.iter()).map(|(a, b)| a.abs_diff(*b)).max().unwrap();
        println!("{name}: {worst}");
        assert!(worst <= 2, "{name} is off by {worst}");
    }
}

#[test]
fn no_size_passes_a_cap_that_holds_a_token() {
    let preprocessor = preprocessor();
    for cap in [1024, 1500, 5000, 9216, 50_000] {
        for original in [[1, 1], [3, 500], [6000, 31], [48, 80], [4000, 3000]] {
            for frames in [1, 6] {
                let [width, height] = preprocessor.size("it", original, frames, cap).unwrap();
                assert!(width % 32 + height % 32 == 0 && (1024..=cap).contains(&u64::from(width * height)));
            }
        }
    }
    assert!(preprocessor.size("it", [1, 201], 1, 5000).unwrap_err().to_string().contains("200 times"));
}
