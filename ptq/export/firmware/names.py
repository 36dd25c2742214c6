"""The name of a model's array, which must mean nothing else to the compiler or the linker."""

import re
import unicodedata

from ptq.errors import Error

_LANGUAGE = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
    constinit continue contract_assert decltype default delete do double dynamic_cast else enum
    explicit export extern false float for friend goto if inline int long mutable namespace new
    noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
    requires return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof union unsigned using virtual void
    volatile wchar_t while xor xor_eq
    flatbuffers gemmlowp linux loop main setup std tflite unix
""".split()  # noqa: SIM905
"""C++ keywords, and the names that compilers or any firmware define."""

_MATH = """
    a?(cos|sin|tan)h? atan2 cbrt ceil copysign drem erfc? exp(2|10|m1)? fabs fdim finite floor
    fm(a|ax|in|od) frexp [lt]?gamma hypot ilogb infinity [jy][01n] ldexp l?l?(rint|round)
    log(2|10|1p|b)? modf nan nearbyint next(after|toward|up|down) pow(10)? remainder remquo
    scalb(l?n)? significand sincos sqrt trunc c(abs|arg|imag|onj|proj|real|exp|log|pow|sqrt)
    ca?(cos|sin|tan)h?
"""
"""Each of these also has a form that ends in f, and one that ends in l."""
_OTHERS = r"""
    (u?int(_fast|_least)?(\d+|max|ptr)|s?size|ptrdiff|l?l?div|clock|time|fpos|float|double|off|wint)_t
    FILE NULL EOF BUFSIZ NAN INFINITY HUGE_VAL[FL]? EDOM ERANGE EILSEQ RAND_MAX CLOCKS_PER_SEC
    EXIT_(SUCCESS|FAILURE) SEEK_(SET|CUR|END) (FLT|L?DBL)_(MIN|MAX|EPSILON) M_(E|PI)
    (U?(INT(\d+|MAX|PTR)?|L?LONG|SHRT)|[SU]?CHAR|SIZE)_(MIN|MAX)
    assert errno offsetof va_(arg|copy|end|list|start) (set|long)jmp jmp_buf signal raise
    fpclassify signbit signgam
    is(finite|inf|nan|normal|unordered|greater(equal)?|less(equal|greater)?)
    isw?(alnum|alpha|ascii|blank|cntrl|x?digit|graph|lower|print|punct|space|upper)
    tow?(lower|upper|ascii) setlocale localeconv
    abort l?l?(abs|div) (aligned_|[cm]|re)alloc alloca free atexit (at_quick_|quick_)?exit
    ato(f|i|ll?) mblen mbr?towc wcr?tomb mbstowcs wcstombs
    bsearch qsort (get|put|set|unset)env s?rand(om)? system
    (mem|wmem)(ccpy|chr|cmp|cpy|move|set) b(cmp|copy|zero) r?index ffs
    (str|wcs)(n?(casecmp|cat|cmp|cpy|dup|len)|r?chr|coll|c?spn|error|ftime|pbrk|sep|str|tok|xfrm)
    (str|wcs)to(d|f|ld|u?ll?) v?(as|d|f|s|sn)?w?(printf|scanf) f?(get|put)(w?c|w?s)
    (get|put)(w?char|w)
    f(close|dopen|eof|error|flush|[gs]etpos|ileno|open|read|reopen|seek|tell|write) clearerr getline
    perror remove rename rewind setv?buf std(in|out|err) tmp(file|nam) ungetc
    (asc|c|diff|gm|local|mk)?time clock daylight timezone tzname
    access alarm s?brk chdir close dup2? environ fork f?stat getpid isatty kill link lseek nice open
    pause pipe read select u?sleep swab sync times truncate unlink wait write
"""
_C_LIBRARY = re.compile("|".join([f"({'|'.join(_MATH.split())})[fl]?", *_OTHERS.split()]))
"""What C's library declares, with the part of POSIX that those for microcontrollers have."""


def checked_symbol(name: str) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)):
        fault = "is no C++ name: use ASCII letters, digits and _, and start with a letter"
    elif name in _LANGUAGE:
        fault = "means something else in C++"
    elif _C_LIBRARY.fullmatch(name):
        fault = "is a name in C's library, with which the firmware would not compile or link"
    else:
        return name
    raise Error(f"--name {name!r} {fault}; try --name {symbol_for(str(name))}")


def symbol_for(stem: str) -> str:
    """The array's name. It has `model` in it, since names such as `log` are the C library's."""
    name = words(stem) or "model"
    if name[0].isdigit():
        return f"model_{name}"
    return name if "model" in name.lower() else f"{name}_model"


def words(text: str) -> str:
    """Its ASCII letters and digits, with `_` for what stands between them."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return "_".join(re.findall("[A-Za-z0-9]+", plain))
