"""The table of JAX's primitives: families, by name, of those that the rules treat alike.

A primitive that is in no family is still answered, by the general rules. A name that the installed JAX
does not have never matches.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each element of the result reads the same element of the operands.
ELEMENTWISE = _names(
    """abs acos acosh acospi add add_any asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi digamma div eq_to erf
    erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd igamma igamma_grad_a igammac imag integer_pow le_to
    lgamma log log1p log2 log2p1 logistic lt_to max min mul mulhi neg nextafter one_minus_square polygamma
    polynomial population_count pow random_gamma_grad real reduce_precision regularized_incomplete_beta rem
    round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square
    stop_gradient sub tan tanh tanpi xor zeta
    and eq ge gt is_finite le lt ne not or"""
)
ADDITIONS = _names("add add_any sub")
ORDERINGS = _names("ge gt le lt")
COMPARISONS = ORDERINGS | {"eq", "ne"}
# Each result is the operand in the same position.
PASSIVE = _names("copy device_put name optimization_barrier reshard sharding_constraint stage")

# Elements are copied. In MOVES they come from one operand, and the parameters alone say from where.
REARRANGING = _names("broadcast_in_dim reshape squeeze transpose")
MOVES = _names("reshape rev slice split tile unstack")
JOINS = _names("concatenate pad stack")
READS = _names("dynamic_slice gather")
SCATTERS = _names("scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub")
WRITES = SCATTERS | {"dynamic_update_slice"}
REF_MOVES = _names("freeze get new_ref swap")

# Work along some axes, and a plain map along the others.
REDUCTIONS = _names("reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum")
CUMULATIVE = _names("cumlogsumexp cummax cummin cumprod cumsum")
WINDOWS = _names("reduce_window_max reduce_window_min reduce_window_sum")
FACTORIZATIONS = _names(
    "cholesky eig eigh geqp3 geqrf hessenberg householder_product lu qr schur svd tridiagonal"
)
MATRIX_PRODUCTS = _names("custom_linear_solve dot_general triangular_solve")

# Across the devices of a `shard_map`.
DEVICE_MOVES = _names("all_gather all_gather_invariant all_to_all ppermute")
DEVICE_REDUCTIONS = _names("pmax pmin psum psum_invariant")

# The results are those of one body, applied to all the operands: the parameter that holds the body.
CALLS = {
    "composite": "jaxpr",
    "compute_on": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "eval_jaxpr": "call_jaxpr",
    "jit": "jaxpr",
    "linear_call": "callee",
    "program_order": "call_jaxpr",
    "remat2": "jaxpr",
    "remat_opt": "fwd_jaxpr",
    "xla_metadata_call": "jaxpr",
}
# Inlining these calls changes no value and no derivative.
PLAIN_CALLS = _names("eval_jaxpr jit remat2")
CUSTOM_DERIVATIVES = _names("custom_jvp_call custom_vjp_call")
# Array work that applies a scalar function of the user's: the parameter that holds the function.
COMBINERS = {"reduce": "jaxpr", "reduce_window": "jaxpr", "scatter": "update_jaxpr"}
CALLBACKS = _names("debug_callback debug_print io_callback")

# An infinity or NaN in an operand gives one in the result.
KEEP_NON_FINITE = _names("abs add add_any log log1p neg sqrt square stop_gradient sub")
# A NaN in an operand gives one in the result, and zeros of either sign give equal results.
PASS_NAN = KEEP_NON_FINITE | _names("convert_element_type div exp expm1 logistic max min mul")
# On integers and Booleans, the result takes its extremes at the extremes of the operands.
MONOTONE = ORDERINGS | _names("add convert_element_type max min mul neg not sub")
# The result is NaN only where an operand that it reads is.
MAKE_NO_NAN = (REARRANGING | JOINS) | _names(
    """abs convert_element_type copy dynamic_slice dynamic_update_slice exp expm1 logistic max min neg
    reduce_max reduce_min rev select_n slice square stage stop_gradient tanh"""
)
# Sums and differences of the operands' elements.
LINEAR = PASSIVE | _names(
    "add add_any convert_element_type cumsum neg reduce_sum scatter-add scatter-sub sub"
)
# The derivative exists at all finite operands; or at all but a zero first operand, or divisor.
SMOOTH = _names("asinh atan cos cosh erf erfc exp exp2 expm1 logistic mul sin sinh square tanh")
POLE_AT_ZERO = _names("cbrt div integer_pow log pow rsqrt sqrt")
# JAX cannot differentiate these by every operand.
NO_DERIVATIVE = _names("igamma_grad_a nextafter polygamma random_gamma_grad regularized_incomplete_beta zeta")
# A result of zero from operands that are not zero has underflowed.
UNDERFLOWING = _names("div erfc exp exp2 igamma igammac integer_pow logistic mul pow square")
# The derivative is finite whatever the operands are.
BOUNDED_DERIVATIVE = PASSIVE | _names(
    """abs add add_any ceil clamp convert_element_type cumsum floor max min neg reduce_sum rem round
    scatter-add sign stop_gradient sub"""
)
# Some elements of an operand may reach no result.
DROPPING = READS | _names("cond select_n slice")
# The result depends on the width of a float by design.
BIT_LEVEL = _names("bitcast_convert_type nextafter random_bits random_gamma rng_bit_generator")
# The sign or phase of each vector in the result is arbitrary.
FREE_IN_SIGN = _names("eig eigh svd")
