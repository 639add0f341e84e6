"""The kinds of statement, and how a body is filled with them."""

STATEMENTS = {}


def statement(weight=1):
    """Registers `generator(body)`. `weight` is how often it is drawn."""

    def register(generator):
        STATEMENTS[generator] = weight
        return generator

    return register


def add_statements(body, count, generators=None):
    """Draws statements until `count` have fitted, or it seems that none will."""
    generators = generators or list(STATEMENTS)
    for generator in body.random.choices(generators, [STATEMENTS.get(each, 1) for each in generators], k=8 * count):
        before = len(body.lines)
        with body.attempt():
            generator(body)
        count -= len(body.lines) > before
        if not count:
            return


def along(dim, index):
    """The subscript that applies `index` to one dimension."""
    return f"[{':, ' * dim}{index}]"


def class_source(name, body, parameters, ending):
    lines = [
        f"class {name}(nn.Module):",
        "    def __init__(self):",
        "        super().__init__()",
        *(f"        {line}" for line in body.section("init")),
        "",
        f"    def forward(self, {parameters}):",
        *(f"        {part}" for line in (*body.section("forward"), *ending) for part in line.splitlines()),
    ]
    return "\n".join(lines)
