//! The fixed vectors that the IQ types' codes pick from.

use std::sync::LazyLock;

use super::types::BlockType::{self, *};

pub struct Grid {
    /// Each entry's weights, before signs and scales; zeros follow an entry of four.
    pub entries: Vec<[u8; 8]>,
    /// A word an entry, for shaders. Four weights are a byte each. Eight are the numbers of their
    /// levels, the first four in the bytes' low nibbles.
    pub words: Vec<u32>,
}

impl Grid {
    fn read(kind: BlockType, levels: &[u8]) -> Self {
        let words = include_str!("grids.txt").split_whitespace().skip_while(|&word| word != kind.name());
        let mut grid = Self { entries: Vec::new(), words: Vec::new() };
        for digits in words.skip(1).take_while(|word| !word.starts_with('I')) {
            let mut entry = [0; 8];
            let mut word = 0;
            for (place, number) in digits.bytes().map(|digit| digit - b'0').enumerate() {
                entry[place] = levels[usize::from(number)];
                let stored = if digits.len() == 4 { entry[place] } else { number };
                word |= u32::from(stored) << (place % 4 * 8 + place / 4 * 4);
            }
            grid.entries.push(entry);
            grid.words.push(word);
        }
        grid
    }
}

impl BlockType {
    pub fn grid(self) -> Option<&'static Grid> {
        macro_rules! grid {
            ($kind:ident, $levels:expr) => {{
                static GRID: LazyLock<Grid> = LazyLock::new(|| Grid::read($kind, &$levels));
                Some(&*GRID)
            }};
        }
        match self {
            // In eighths, from -1.
            IQ1_S | IQ1_M => grid!(IQ1_S, [0, 8, 16]),
            IQ2_XXS => grid!(IQ2_XXS, [8, 25, 43]),
            IQ2_XS => grid!(IQ2_XS, [8, 25, 43]),
            IQ2_S => grid!(IQ2_S, [8, 25, 43]),
            IQ3_XXS => grid!(IQ3_XXS, [4, 12, 20, 28, 36, 44, 52, 62]),
            IQ3_S => grid!(IQ3_S, [1, 3, 5, 7, 9, 11, 13, 15]),
            _ => None,
        }
    }
}
