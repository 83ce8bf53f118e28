// The device's cooperative matrices: Sums += Left × Right.
//
// Fragments must start at multiples of 16 bytes, and drivers pack workgroup variables tightly. So in a kernel that uses
// them, every workgroup variable has a multiple of 16 bytes.

@if(SIDE_16) const SIDE = 16u;
@if(SIDE_16) alias Left = coop_mat16x16<f16, A>;
@if(SIDE_16) alias Right = coop_mat16x16<f16, B>;
@if(SIDE_16) alias Sums = coop_mat16x16<f32, C>;

@if(!SIDE_16) const SIDE = 8u;
@if(!SIDE_16) alias Left = coop_mat8x8<f16, A>;
@if(!SIDE_16) alias Right = coop_mat8x8<f16, B>;
@if(!SIDE_16) alias Sums = coop_mat8x8<f32, C>;

// Operands are staged in workgroup memory as cells of CELL values. Whole quads are a tenth faster, but Metal loads
// fragments only from scalars.
@if(QUAD_STAGING) const CELL = 4u;
@if(QUAD_STAGING) alias Cell = vec4<f16>;
@if(!QUAD_STAGING) const CELL = 1u;
@if(!QUAD_STAGING) alias Cell = f16;

const QUAD_CELLS = 4 / CELL;

// Halves travel from memory as words, eight at a time. A driver would take vectors of f16 apart and put them together again.
alias Octet = vec4<u32>;

fn quad_of(octet: Octet, quad: u32) -> vec4<f16> {
    return vec4(bitcast<vec2<f16>>(octet[2 * quad]), bitcast<vec2<f16>>(octet[2 * quad + 1]));
}

fn cell_of(quad: vec4<f16>, cell: u32) -> Cell {
    @if(QUAD_STAGING) return quad;
    @else return quad[cell];
}
