// The device's cooperative matrices: Sums += Left × Right.

@if(SIDE_16) const SIDE = 16u;
@if(SIDE_16) alias Left = coop_mat16x16<f16, A>;
@if(SIDE_16) alias Right = coop_mat16x16<f16, B>;
@if(SIDE_16) alias Sums = coop_mat16x16<f32, C>;

@if(!SIDE_16) const SIDE = 8u;
@if(!SIDE_16) alias Left = coop_mat8x8<f16, A>;
@if(!SIDE_16) alias Right = coop_mat8x8<f16, B>;
@if(!SIDE_16) alias Sums = coop_mat8x8<f32, C>;
