use std::{io::Cursor, process::Command};

use image::{DynamicImage, ImageFormat, Luma, Rgb};

use super::*;

fn picture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/pictures").join(name)
}

fn still(bytes: Vec<u8>) -> Still {
    Still { name: "it".into(), bytes: Arc::new(bytes) }
}

fn png(picture: impl Into<DynamicImage>) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    picture.into().write_to(&mut file, ImageFormat::Png).unwrap();
    file.into_inner()
}

#[test]
fn sixteen_bits_give_what_eight_do() {
    let colour = still(std::fs::read(picture("transparent.png")).unwrap());
    let deep = image::load_from_memory(&colour.bytes).unwrap().into_rgba16();
    assert!(still(png(deep)).decode().unwrap() == colour.decode().unwrap());
    let grey = image::ImageBuffer::from_pixel(2, 2, Luma([0x8080u16]));
    assert_eq!(still(png(grey)).decode().unwrap()[(1, 1)], Rgb([0x80; 3]));
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    for name in ["wide.png", "photograph.jpg", "small.webp"] {
        let bytes = std::fs::read(picture(name)).unwrap();
        for length in (0..bytes.len() - 30).step_by(bytes.len() / 40) {
            let message = still(bytes[..length].to_vec()).decode().err().map(|error| error.to_string());
            assert!(message.is_some_and(|text| text.starts_with("it is ")), "{name} cut at {length}");
        }
    }
}

#[test]
fn what_follows_a_jpeg_is_ignored() {
    let bytes = std::fs::read(picture("photograph.jpg")).unwrap();
    let with_clip = [&bytes[..], b"\xff\xda a phone's motion photo"].concat();
    assert!(still(with_clip).decode().unwrap() == still(bytes).decode().unwrap());
}

#[test]
fn a_header_that_claims_too_many_pixels_is_refused_before_decoding() {
    let mut bytes = std::fs::read(picture("photograph.jpg")).unwrap();
    let frame = bytes.windows(2).position(|mark| mark == [0xff, 0xc0]).unwrap();
    bytes[frame + 5..][..4].copy_from_slice(&[0x3e, 0x80, 0x3e, 0x80]);
    let message = still(bytes).size().unwrap_err().to_string();
    assert!(message.contains("16000 x 16000 pixels, more than the limit of 134217728"), "{message}");
}

#[test]
fn videos_of_any_name_container_and_rate_give_the_frames_asked_for() {
    let folder = tempfile::tempdir().unwrap();
    for (name, rate, expected) in [
        ("-i $(a); b.mp4", "30000/1001", 30.0 / 1.001),
        ("50%d #é.mkv", "24", 24.0),
        ("c.avi", "25/2", 12.5),
        ("d.mpg", "25", 25.0),
    ] {
        let made = folder.path().join(format!("made.{}", &name[name.len() - 3..]));
        let path = folder.path().join(name);
        let source = format!("color=size=32x16:rate={rate},format=gray,geq=lum=N*4");
        let options = [
            "-v",
            "error",
            "-f",
            "lavfi",
            "-i",
            &source,
            "-frames:v",
            "60",
            "-bf",
            "2",
            "-pix_fmt",
            "yuv420p",
        ];
        assert!(Command::new("ffmpeg").args(options).arg(&made).status().unwrap().success());
        std::fs::rename(made, &path).unwrap();

        let video = Video::open(&path).unwrap();
        let mut shades = Vec::new();
        assert!(video.frames == 60 && (video.frames_per_second - expected).abs() < 1e-9, "{name}");
        let mut take = |frame: RgbImage| shades.push((f32::from(frame[(31, 15)][1]) / 4.0).round());
        video.decode(&[0, 1, 30, 59], |frame| Ok(frame).map(&mut take)).unwrap();
        assert_eq!(shades, [0.0, 1.0, 30.0, 59.0], "{name}");
    }
}

#[test]
fn a_clip_that_was_cut_without_encoding_decodes_to_its_last_frame() {
    let folder = tempfile::tempdir().unwrap();
    let ffmpeg = |words: &str| {
        let status = Command::new("ffmpeg").args(words.split(' ')).current_dir(&folder).status();
        assert!(status.unwrap().success());
    };
    ffmpeg(
        "-v error -f lavfi -i testsrc=size=64x48:rate=25:duration=4 -c:v mpeg2video -bf 2 -g 12 whole.mkv",
    );
    for name in ["cut.mkv", "cut.mp4"] {
        ffmpeg(&format!("-v error -ss 1.2 -i whole.mkv -c copy {name}"));
        let video = Video::open(&folder.path().join(name)).unwrap();
        assert!((69..=80).contains(&video.frames) && video.frames_per_second == 25.0, "{name}");
        video.decode(&[0, video.frames - 1], |_| Ok(())).unwrap();
    }
}

#[test]
fn a_playlist_is_no_video() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(picture("clip.mkv"), folder.path().join("clip.mkv")).unwrap();
    std::fs::write(folder.path().join("list.mp4"), "ffconcat version 1.0\nfile clip.mkv\n").unwrap();
    let message = Video::open(&folder.path().join("list.mp4")).err().unwrap().to_string();
    assert!(message.contains("is damaged or no video"), "{message}");
}
