//! Lets each task write its own part of one output.

use std::{
    marker::PhantomData,
    ops::Range,
    sync::atomic::{AtomicBool, Ordering},
};

/// Bands of a table's columns, each of which can be taken once.
pub struct Parts<'a, T> {
    start: *mut T,
    rows: usize,
    width: usize,
    columns: Range<usize>,
    step: usize,
    is_taken: Vec<AtomicBool>,
    table: PhantomData<&'a mut [T]>,
}

// SAFETY: no two threads get the same item.
unsafe impl<T: Send> Sync for Parts<'_, T> {}

pub struct Band<'a, T> {
    parts: &'a Parts<'a, T>,
    columns: Range<usize>,
}

impl<'a, T> Parts<'a, T> {
    /// Of `step` columns each, from a table whose rows are `width` long.
    pub fn bands(table: &'a mut [T], width: usize, columns: Range<usize>, step: usize) -> Self {
        assert!(columns.end <= width);
        let is_taken = columns.clone().step_by(step).map(|_| AtomicBool::new(false)).collect();
        let rows = table.len().checked_div(width).unwrap_or(0);
        Self { start: table.as_mut_ptr(), rows, width, columns, step, is_taken, table: PhantomData }
    }

    /// Of so many items each.
    pub fn chunks(items: &'a mut [T], step: usize) -> Self {
        let count = items.len();
        Self::bands(items, count, 0..count, step)
    }

    pub fn count(&self) -> usize {
        self.is_taken.len()
    }

    pub fn band(&self, index: usize) -> Band<'_, T> {
        assert!(!self.is_taken[index].swap(true, Ordering::Relaxed), "each part has one task");
        let start = self.columns.start + index * self.step;
        Band { parts: self, columns: start..self.columns.end.min(start + self.step) }
    }

    #[allow(clippy::mut_from_ref, reason = "it is given once")]
    pub fn chunk(&self, index: usize) -> &mut [T] {
        let columns = self.band(index).columns;
        assert!(self.rows > 0);
        // SAFETY: within the first row, and these columns are given only once.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(columns.start), columns.len()) }
    }
}

impl<T> Band<'_, T> {
    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        let parts = self.parts;
        assert!(row < parts.rows);
        // SAFETY: within the table, and these columns are this band's alone.
        unsafe {
            std::slice::from_raw_parts_mut(
                parts.start.add(row * parts.width + self.columns.start),
                self.columns.len(),
            )
        }
    }

    pub fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }
}
