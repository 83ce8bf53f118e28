// The device's cooperative matrices (tensor cores). One multiply-add computes FragmentC += FragmentA × FragmentB.
//
// A fragment must start at a multiple of 16 bytes, and drivers pack workgroup variables tightly. So in a kernel that
// uses fragments, the size of every workgroup variable is a multiple of 16 bytes.

@if(FRAGMENT_16) const FRAGMENT_SIZE = 16u;
@if(FRAGMENT_16) alias FragmentA = coop_mat16x16<f16, A>;
@if(FRAGMENT_16) alias FragmentB = coop_mat16x16<f16, B>;
@if(FRAGMENT_16) alias FragmentC = coop_mat16x16<f32, C>;

@if(!FRAGMENT_16) const FRAGMENT_SIZE = 8u;
@if(!FRAGMENT_16) alias FragmentA = coop_mat8x8<f16, A>;
@if(!FRAGMENT_16) alias FragmentB = coop_mat8x8<f16, B>;
@if(!FRAGMENT_16) alias FragmentC = coop_mat8x8<f32, C>;

// Operands are staged in workgroup memory as arrays of `Element`, which holds ELEMENT_SIZE values. Elements of four
// values are a tenth faster, but Metal loads fragments only from arrays of scalars.
@if(VEC4_STAGING) const ELEMENT_SIZE = 4u;
@if(VEC4_STAGING) alias Element = vec4<f16>;
@if(!VEC4_STAGING) const ELEMENT_SIZE = 1u;
@if(!VEC4_STAGING) alias Element = f16;

const VEC4_ELEMENTS = 4 / ELEMENT_SIZE;

// Eight f16 values, loaded from memory as four words. A driver would unpack and repack a vector of f16.
alias Half8 = vec4<u32>;

fn vec4_of(half8: Half8, vec4_idx: u32) -> vec4<f16> {
    return vec4(bitcast<vec2<f16>>(half8[2 * vec4_idx]), bitcast<vec2<f16>>(half8[2 * vec4_idx + 1]));
}

fn element_of(values: vec4<f16>, element: u32) -> Element {
    @if(VEC4_STAGING) return values;
    @else return values[element];
}
