// What the weight formats share. `kernels/format.rs` describes their bytes.
//
// A pack is 16 bytes of one row's codes, and a quad is four neighbouring weights. Each file in `formats/` gives:
//   PACK_QUADS                  the quads in a pack
//   scale_word(index)           loads the word that has a pack's group scales; packs count from the start of the shard
//   pack_scales(word, index)    decodes them
//   code_quad(pack, quad)       four codes as floats
//   byte_quad(pack, quad)       if the codes are integers: BYTE_FACTOR times four codes, as signed bytes
//   half_quad(pack, quad)       with PLAIN_CODES: four codes as f16, in the order `xzyw`

@group(0) @binding(1) var<storage> codes: array<vec4<u32>>; // [WEIGHT_ROWS, packs]
@group(0) @binding(2) var<storage> group_scales: array<u32>; // [WEIGHT_ROWS, COLUMNS / 16] bytes, in most formats
@group(0) @binding(3) var<storage> row_scales: array<f32>; // [WEIGHT_ROWS]

const GROUP_QUADS = 4u;

struct Pack {
    words: vec4<u32>,
    scales: vec2<f32>, // one for each group of 16 weights
}

fn row_scale(row: u32) -> f32 {
    @if(QUANTISED) return row_scales[row];
    @else return 1.0;
}

// The scale bytes from that of `group` on, out of the word that has it.
fn scale_bytes(word: u32, group: u32) -> u32 {
    return word >> (8 * (group % 4));
}

// Moves the sign, exponent and mantissa of the lowest byte to their places in an f32.
fn group_scale(bytes: u32) -> f32 {
    let on_top = bitcast<i32>(bytes << 24);
    return bitcast<f32>((bitcast<u32>(on_top >> 5) & 0x83f80000u) | 0x3c000000u);
}

// What `e4m3` counts in.
const E4M3_UNIT = 256.0;

// One byte of a word as an E4M3 number, over E4M3_UNIT. With exponent 0 the f32 has a leading one too many; doubling it
// and taking that one away gives the value, and for no other exponent gives less. So no subnormal float arises.
fn e4m3(word: u32, byte: u32) -> f32 {
    let on_top = word << (24 - 8 * byte);
    let as_normal = bitcast<f32>(((on_top >> 4) & 0x07f00000u) | 0x38000000u);
    let magnitude = min(as_normal, fma(as_normal, 2.0, -1.0 / 16384.0));
    return bitcast<f32>(bitcast<u32>(magnitude) | (on_top & 0x80000000u));
}

// The same value, but in a register. An instruction holds one constant, so masking and flipping with two would take two.
fn in_register(constant: u32) -> u32 {
    return constant - u32(arrayLength(&codes) == 0);
}

// The signed field of `bits` bits at `shift` in each byte of a word. Each field becomes the end of the mantissa of a
// float whose exponent makes it count in ones, which is several times faster than converting an integer.
fn signed_fields(word: u32, shift: u32, bits: u32) -> vec4<f32> {
    let place = vec4(0u, 8u, 0u, 8u) + shift;
    let zero = ((150 - place) << vec4(23u)) | (vec4(1u << (bits - 1)) << place);
    let mask = ((1u << bits) - 1) << shift;
    let fields = vec4(word, word, word >> 16, word >> 16) & vec2(in_register(mask), in_register(mask << 8)).xyxy;
    return bitcast<vec4<f32>>(fields ^ zero) - bitcast<vec4<f32>>(zero);
}

// The same in f16, two fields at a time. They come out in the order `xzyw`.
fn signed_halves(word: u32, shift: u32, bits: u32) -> vec4<f16> {
    let zero = (((25 - shift) << 10) | (1u << (bits - 1 + shift))) * 0x10001u;
    let fields = (vec2(word, word >> 8) & vec2(in_register((((1u << bits) - 1) << shift) * 0x10001u))) ^ vec2(zero);
    return vec4(bitcast<vec2<f16>>(fields.x), bitcast<vec2<f16>>(fields.y)) - bitcast<vec2<f16>>(zero).xxxx;
}
