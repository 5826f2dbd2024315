"""Decision trees, walked a group at a time and without a branch, so that one tree's loads overlap another's."""

from ticktrim.engine.kernels.call import Call, op_kernel
from ticktrim.engine.kernels.simd import FLOAT, FLOATS, INT, WORD, Code, Value, Variable
from ticktrim.engine.kernels.tables import TREE_GROUP, TREE_NODE, TREES_AT_ONCE, VECTOR_BYTES, offset_of


@op_kernel
def walk(code: Code, call: Call) -> None:
    """output = Σ over trees of the votes of the leaf that the first operand leads to.

    The op's `weights` are the TREE_NODEs and the votes, and its `scales` are `weight_rows` TREE_GROUPs.
    """
    size = call.channels * 4
    for row in call.each_row():
        output = row.output()
        features = row.first()
        for at in code.range(size, VECTOR_BYTES):
            code.store(code.value(FLOATS, 0.0), output, at)
        for index in code.range(call.weight_rows):
            group = call.scales + index * TREE_GROUP.itemsize
            roots = group + offset_of(TREE_GROUP, "roots")
            nodes = [Variable(call.weights + _offset(roots, tree * 4)) for tree in range(TREES_AT_ONCE)]
            for _ in code.range(code.field(TREE_GROUP, group, "depth")):
                for node in nodes:
                    node.set(call.weights + _child(node.get(), features))
            for at in code.range(size, VECTOR_BYTES):
                total = code.load(FLOATS, output, at)
                for node in nodes:
                    total = total + code.load(FLOATS, call.weights + code.field(TREE_NODE, node.get(), "votes"), at)
                code.store(total, output, at)


def _child(node: Value, features: Value) -> Value:
    """The offset of the node that comes next. A leaf leads to itself."""
    code = node.code
    x = code.load(FLOAT, features, code.field(TREE_NODE, node, "feature"))
    is_high = (x > code.load(FLOAT, node, offset_of(TREE_NODE, "threshold"))).convert("zext", INT)
    is_missing = x.differs(x).convert("zext", INT)
    return _offset(node + offset_of(TREE_NODE, "children"), (is_high + 2 * is_missing) * 4)


def _offset(table: Value, at: Value | int) -> Value:
    return table.code.load(WORD, table, at).convert("zext", INT)
