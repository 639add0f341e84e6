"""Code that takes a hand in differentiation."""

from tests.fuzz.statements.registry import statement

FUNCTION = """\
class {name}(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return {result}

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos() / 2"""


@statement()
def custom_function(body):
    name = body.name("Function")
    body.add("module", FUNCTION.format(name=name, result=body.pick("x.sin()", "x.clone()", "x.view_as(x)")))
    body.assign(f"{name}.apply({body.value()})")


@statement()
def gradient_hook(body):
    x = body.assign(f"{body.value(lambda x: x.batch_dims)} * {body.parameter(1)}")
    body.add("forward", f"if {x}.requires_grad: {x}.register_hook(lambda gradient: gradient.tanh())")


@statement()
def straight_through(body):
    x = body.value()
    body.assign(f"{x} + (({x} * 3.3).round() / 3.3 - {x}).detach()")


@statement()
def gradient_in_forward(body):
    x = body.value(lambda x: x.shape[-1] and x.batch_dims and not body.pure)
    layer, point = body.layer(f"nn.Linear({x.shape[-1]}, 4)"), body.let(f"{x}.detach().clone().requires_grad_()")
    slope = f"torch.autograd.grad({layer}({point}).tanh().sum(), {point}, create_graph=True)[0]"
    name = body.name("v")
    body.add("forward", f"with torch.enable_grad(): {name} = {slope} + {x}")
    body.assign(f"{name}.sin()")
