//! Bicubic scaling as PIL and torchvision do it: across, then down, rounding to bytes in between.
//! The `image` crate's keeps the overshoot at edges between the two, and so gives other pixels.

use image::{Rgb, RgbImage};

pub fn resize(picture: &RgbImage, [width, height]: [u32; 2]) -> RgbImage {
    let across = taps(picture.width(), width);
    let down = taps(picture.height(), height);
    let narrow =
        RgbImage::from_fn(width, picture.height(), |x, y| blend(&across[x as usize], |x| picture[(x, y)]));
    RgbImage::from_fn(width, height, |x, y| blend(&down[y as usize], |y| narrow[(x, y)]))
}

fn blend(taps: &[(u32, f32)], pixel: impl Fn(u32) -> Rgb<u8>) -> Rgb<u8> {
    let mut sums = [0.5; 3];
    for &(at, weight) in taps {
        sums.iter_mut().zip(pixel(at).0).for_each(|(sum, value)| *sum += weight * f32::from(value));
    }
    Rgb(sums.map(|sum| sum as u8))
}

/// For each new pixel of a line, the old ones that make it and their weights.
fn taps(old: u32, new: u32) -> Vec<Vec<(u32, f32)>> {
    let scale = f64::from(old) / f64::from(new);
    let reach = scale.max(1.0);
    let pixel = |index: u32| {
        let centre = (f64::from(index) + 0.5) * scale;
        let near = (centre - 2.0 * reach + 0.5) as u32..old.min((centre + 2.0 * reach + 0.5) as u32);
        let weight = |at: u32| catmull_rom(((f64::from(at) + 0.5 - centre) / reach).abs());
        let total: f64 = near.clone().map(weight).sum();
        near.map(|at| (at, (weight(at) / total) as f32)).collect()
    };
    (0..new).map(pixel).collect()
}

fn catmull_rom(x: f64) -> f64 {
    match x {
        ..1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        ..2.0 => ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0,
        _ => 0.0,
    }
}
