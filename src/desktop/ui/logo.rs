//! The window's icon: three threads woven across three.

use eframe::egui::IconData;

/// The width of a cell in pixels. A cell is a thread with a gap on each side.
const CELL: u32 = 40;
const GAP: u32 = 6;
const SIZE: u32 = 3 * CELL;
const WARP: [u8; 4] = [0x5b, 0x63, 0xe6, 0xff];
const WEFT: [u8; 4] = [0xf0, 0xa8, 0x48, 0xff];

pub fn logo() -> IconData {
    let is_thread = |position: u32| (GAP..CELL - GAP).contains(&(position % CELL));
    let pixel = |index: u32| {
        let (x, y) = (index % SIZE, index / SIZE);
        match ((x / CELL + y / CELL).is_multiple_of(2), is_thread(x), is_thread(y)) {
            (true, true, _) | (_, true, false) => WARP,
            (_, _, true) => WEFT,
            _ => [0; 4],
        }
    };
    IconData { rgba: (0..SIZE * SIZE).flat_map(pixel).collect(), width: SIZE, height: SIZE }
}
