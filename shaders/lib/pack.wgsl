// What the weight formats share. `Format` in `src/kernels/` describes their bytes.
//
// A pack is what a thread loads at once: 16 bytes of one row's codes, or the codes of 32 weights if those have fewer
// than 8 bits. Each file in `formats/` defines:
//   PACK_VEC4S                   the number of vec4s of weights in a pack
//   MAX_WEIGHT                   if the codes are integers: a power of two that no code times its scale exceeds
//   scale_word(index)            loads the word that holds a pack's group scales; `index` counts packs in the shard
//   pack_scales(word, index)     decodes those scales
//   decode_f32(pack, vec4_idx)   returns four codes as f32
//   decode_int8(pack, vec4_idx)  if the codes are integers: returns INT8_FACTOR times four codes, as signed bytes
//   decode_f16(pack, vec4_idx)   with PLAIN_CODES: returns four codes as f16, in the order `xzyw`
// For the GROUPED formats, `lib/grouped_row.wgsl` takes the place of the two functions about scales.

@if(NARROW_PACKS) alias PackWords = vec2<u32>;
@if(!NARROW_PACKS) alias PackWords = vec4<u32>;

@group(0) @binding(1) var<storage> codes: array<PackWords>; // [WEIGHT_ROWS, packs]
@group(0) @binding(2) var<storage> group_scales: array<u32>; // [WEIGHT_ROWS, COLUMNS / 16] bytes, in most formats
@group(0) @binding(3) var<storage> row_scales: array<f32>; // [WEIGHT_ROWS]

// A quantisation group is 16 weights.
const GROUP_VEC4S = 4u;
// So many vec4s are summed before a scale is applied. With WIDE_GROUPS, both halves of a pack have the same scale and
// offset.
@if(WIDE_GROUPS) const SCALE_VEC4S = 8u;
@if(!WIDE_GROUPS) const SCALE_VEC4S = GROUP_VEC4S;

struct Pack {
    words: vec4<u32>,
    scales: vec2<f32>, // one for each group of 16 weights
    @if(GROUPED) extra: vec4<u32>, // what `words` has no room for
    @if(GROUPED) offsets: vec2<f32>, // with OFFSETS, added to each group's weights after the scale
}

// Multiplies a pack's weights by `factor`.
fn scaled_pack(pack: Pack, factor: f32) -> Pack {
    var scaled = pack;
    scaled.scales *= factor;
    @if(OFFSETS) scaled.offsets *= factor;
    return scaled;
}

// Returns what the offsets of two groups add to a dot product, from the sums of those groups' inputs.
fn offset_dot(offsets: vec2<f32>, input_sums: vec2<f32>) -> f32 {
    @if(WIDE_GROUPS) return offsets.x * (input_sums.x + input_sums.y);
    @else return dot(offsets, input_sums);
}

// Returns the sum of a word's four signed bytes.
fn sum_of_int8(word: u32) -> i32 {
    return dot4I8Packed(word, 0x01010101u);
}

fn row_scale(row: u32) -> f32 {
    @if(QUANTISED) return row_scales[row];
    @else return 1.0;
}

// Shifts a word of scale bytes so that the byte of `group` is the lowest.
fn scale_bytes(word: u32, group: u32) -> u32 {
    return word >> (8 * (group % 4));
}

// Decodes the q4 or q8 scale in the lowest byte, by moving its sign, exponent and mantissa to their places in an f32.
fn group_scale(bytes: u32) -> f32 {
    let in_high_byte = bitcast<i32>(bytes << 24);
    return bitcast<f32>((bitcast<u32>(in_high_byte >> 5) & 0x83f80000u) | 0x3c000000u);
}

// `e4m3` returns its value divided by this.
const E4M3_UNIT = 256.0;

// Decodes one byte of a word as FP8 E4M3, divided by E4M3_UNIT, without making a subnormal f32.
//
// With exponent 0, `as_normal` has an implicit leading one that the value lacks. Doubling it and subtracting that one
// gives the value. For every other exponent the same formula gives no less than `as_normal`, so `min` picks right.
fn e4m3(word: u32, byte: u32) -> f32 {
    let in_high_byte = word << (24 - 8 * byte);
    let as_normal = bitcast<f32>(((in_high_byte >> 4) & 0x07f00000u) | 0x38000000u);
    let magnitude = min(as_normal, fma(as_normal, 2.0, -1.0 / 16384.0));
    return bitcast<f32>(bitcast<u32>(magnitude) | (in_high_byte & 0x80000000u));
}

// Returns its argument, but makes the driver keep it in a register. An instruction can hold only one constant, so a
// mask and an XOR with two constants would take two instructions.
fn in_register(constant: u32) -> u32 {
    return constant - u32(arrayLength(&codes) == 0);
}

// Converts the signed field of `bits` bits at `shift` in each byte of a word to f32. Each field is put into the
// mantissa of a magic number whose exponent gives it a unit of one, and the magic number is subtracted. That is several
// times faster than an integer conversion.
fn signed_fields(word: u32, shift: u32, bits: u32) -> vec4<f32> {
    let position = vec4(0u, 8u, 0u, 8u) + shift;
    let magic = ((150 - position) << vec4(23u)) | (vec4(1u << (bits - 1)) << position);
    let mask = ((1u << bits) - 1) << shift;
    let fields = vec4(word, word, word >> 16, word >> 16) & vec2(in_register(mask), in_register(mask << 8)).xyxy;
    return bitcast<vec4<f32>>(fields ^ magic) - bitcast<vec4<f32>>(magic);
}

// Does what `signed_fields` does, in f16 and two fields at a time. The results are in the order `xzyw`.
fn signed_fields_f16(word: u32, shift: u32, bits: u32) -> vec4<f16> {
    let magic = (((25 - shift) << 10) | (1u << (bits - 1 + shift))) * 0x10001u;
    let fields = (vec2(word, word >> 8) & vec2(in_register((((1u << bits) - 1) << shift) * 0x10001u))) ^ vec2(magic);
    return vec4(bitcast<vec2<f16>>(fields.x), bitcast<vec2<f16>>(fields.y)) - bitcast<vec2<f16>>(magic).xxxx;
}
