from ptq.graph import Editor, Operator
from tests.builder import Net


def links(graph):
    return {t: (t.producer, set(t.readers)) for t in graph.tensors}


def test_each_edit_leaves_the_links_that_linking_anew_gives():
    net = Net()
    x = net.input(2, 8)
    hidden = net.dense(x, 8)
    [graph] = net.model(y=net.binary("MUL", net.op("TANH", [hidden]), hidden)).subgraphs
    (layer, tanh, product), editor = graph.operators, Editor(graph)
    layer.number = 7
    a, b = x.like("a", x.form), x.like("b", x.form)

    editor.replace(tanh, Operator("ABS", [hidden], [a]), Operator("EXP", [a], tanh.outputs))
    editor.set_input(product, 1, tanh.outputs[0])
    editor.set_output(layer, 0, b)
    editor.insert_after(layer, Operator("ADD", [b, b], [hidden]))

    graph.tensors += [a, b]
    edited = links(graph)
    graph.link()
    assert edited == links(graph)
    assert [op.kind for op in graph.operators] == ["FULLY_CONNECTED", "ADD", "ABS", "EXP", "MUL"]
    assert graph.operators[1].number == 7
