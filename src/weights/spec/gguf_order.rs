//! Rows and columns that llama.cpp keeps in another order than the release does, and that loading leaves so.
//!
//! LoRA adapters always have the release's order, and importance matrices always have llama.cpp's.

/// A run of rows or columns that is heads in equal groups. A release has one group after the other, and llama.cpp has
/// the first head of each group, then the second of each, and so on.
#[derive(Clone, Copy, Debug)]
pub struct TiledHeads {
    pub first: u32,
    pub heads: u32,
    pub head_size: u32,
    pub groups: u32,
}

/// How llama.cpp orders one matrix.
#[derive(Clone, Debug, Default)]
pub struct GgufOrder {
    /// Whether the checkpoint at hand is in this order.
    pub is_stored: bool,
    /// The rows count as if the matrix's parts lay one below the other.
    pub rows: Vec<TiledHeads>,
    pub columns: Vec<TiledHeads>,
}

impl GgufOrder {
    /// Returns the release's number for a row of the checkpoint.
    pub(in crate::weights) fn released_row(&self, row: u32) -> u32 {
        if self.is_stored { released(&self.rows, row) } else { row }
    }

    /// Returns the release's number for a column of the checkpoint.
    pub(in crate::weights) fn released_column(&self, column: u32) -> u32 {
        if self.is_stored { released(&self.columns, column) } else { column }
    }

    /// Takes a value for each column from llama.cpp's order to the checkpoint's.
    #[cfg(not(target_arch = "wasm32"))]
    pub(in crate::weights) fn reorder_columns(&self, values: &mut [f32]) {
        if !self.is_stored {
            for (column, value) in (0..).zip(values.to_vec()) {
                values[released(&self.columns, column) as usize] = value;
            }
        }
    }
}

/// Returns the release's number for one of llama.cpp's.
fn released(runs: &[TiledHeads], index: u32) -> u32 {
    let run = runs.iter().find(|run| (run.first..run.first + run.heads * run.head_size).contains(&index));
    run.map_or(index, |&TiledHeads { first, heads, head_size, groups }| {
        let (head, channel) = ((index - first) / head_size, (index - first) % head_size);
        first + (head % groups * (heads / groups) + head / groups) * head_size + channel
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heads_go_back_to_their_groups() {
        let runs = vec![TiledHeads { first: 1, heads: 6, head_size: 2, groups: 2 }];
        let in_gguf = [0, 1, 2, 7, 8, 3, 4, 9, 10, 5, 6, 11, 12, 13];
        for is_stored in [false, true] {
            let order = GgufOrder { is_stored, rows: Vec::new(), columns: runs.clone() };
            let in_checkpoint: Vec<u32> = (0..14).map(|column| order.released_column(column)).collect();
            assert_eq!(in_checkpoint, if is_stored { in_gguf.to_vec() } else { Vec::from_iter(0..14) });
            let mut values = in_gguf.map(|column| column as f32);
            order.reorder_columns(&mut values);
            assert_eq!(values.map(|value| value as u32)[..], in_checkpoint);
        }
    }
}
