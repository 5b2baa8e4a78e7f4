"""torch.compile(backend="pellucid") against eager PyTorch."""

import copy
import os

import pellucid as pel
import pytest
import torch
import torch.nn.functional as F
from torch import nn


@pytest.fixture(params=["cpu", "cuda"])
def where(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU here")
    torch._dynamo.reset()
    torch.manual_seed(0)
    pel.record_decisions(1 << 16)
    with torch.backends.cudnn.flags(allow_tf32=False):
        yield request.param
    pel.stop_recording_decisions()


def left_to_pytorch():
    return [f"{d.op}: {d.because}" for d in pel.decisions() if d.site == "torch"]


def compiled(function, **options):
    return torch.compile(function, backend="pellucid", fullgraph=True, **options)


def check(function, *inputs, **options):
    """Compares the results, their strides, and the gradients of the inputs that ask for one."""
    ours, theirs = compiled(function, **options)(*inputs), function(*inputs)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5, equal_nan=True)
    wanted = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    if wanted:
        seeds = [torch.randn_like(y) for y in theirs if y.requires_grad]
        gradients = (torch.autograd.grad([y for y in ys if y.requires_grad], wanted, seeds) for ys in (ours, theirs))
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    return ours, theirs


def leaf(where, *shape):
    return torch.randn(*shape, device=where, requires_grad=True)


def test_elementwise_operators_and_their_gradients_match(where):
    def function(x, y, n):
        positive = x.abs() + 0.5
        smooth = [f(x) for f in (F.gelu, F.silu, F.softplus, F.elu, F.leaky_relu, F.hardtanh, F.mish, torch.sigmoid)]
        smooth += [F.gelu(x, approximate="tanh"), x.tanh(), x.erf(), x.expm1(), x.atan2(y), positive.rsqrt(), 2**x]
        smooth += [positive.log1p(), positive**y, torch.add(x, y, alpha=2), 1 - x, x.clamp(-0.5, 0.5), x.fmod(0.7)]
        smooth += [x % -0.7, x.maximum(y), x.lerp(y, 0.3), x.masked_fill(y > 0, 2), x * n, x.relu()]
        steps = [x.round(), x.round(decimals=1), x.sign(), x.div(y, rounding_mode="trunc"), n / 2, (x < n).float()]
        whole = [n.div(-3, rounding_mode="trunc"), n // -3, n.fmod(3), n % 3, ~n & 6, n << 2, (n > 0) ^ (x > 0)]
        return torch.stack(smooth), torch.stack(steps).detach(), torch.stack(whole)

    check(function, leaf(where, 5, 7), leaf(where, 7), torch.randint(-9, 9, (5, 7), device=where))
    assert left_to_pytorch() == []


def test_reductions_and_sorts_match(where):
    def function(x):
        sums = [x.sum(1), x.mean(-1), x.amax(1), x.prod(1), x.var(1), x.std(1, correction=0), x.logsumexp(1)]
        rows = x.cumsum(1) + x.softmax(1) + x.log_softmax(0) + x.sort(1, descending=True).values
        return torch.stack(sums), rows, *x.min(0), *x.topk(2), x.argmax(), (x > 1).any(0), (x > 0).sum(), x.norm()

    check(function, leaf(where, 4, 6))
    assert left_to_pytorch() == []


def test_movement_and_indexing_match(where):
    def function(x, rows, columns):
        written = x.clone()
        written[1:4:2, -2] = x[0, :2]
        written[rows[:2], 0] = 5
        parts = [written, x.flip(0).roll(2, 1), F.pad(x, (2, -1, 0, 1), value=3), x.repeat(2, 1), x.diagonal(1) * 2]
        parts += [x[rows], x[:, rows], x.gather(1, columns), x.scatter(1, columns, 2.0), x.index_select(0, rows)]
        parts += [
            x.scatter_add(1, columns, x[:3, :2]),
            x.index_add(0, rows, x[:3]),
            x.triu(1),
            torch.cat(x.split(4, 1)[::-1], 1),
        ]
        parts += [F.embedding(rows, x, padding_idx=3), F.pad(x[None], (2, 1), mode="reflect"), x.unfold(1, 3, 2) + 1]
        return [part * 1.5 for part in parts]

    rows, columns = torch.tensor([3, 0, 3], device=where), torch.tensor([[5, 0], [1, 2], [4, 3]], device=where)
    check(function, leaf(where, 4, 6), rows, columns)
    assert left_to_pytorch() == []


def test_scatters_that_combine_bags_and_strides_match(where):
    def function(x, ids, offsets):
        places, whole = ids[:6].reshape(2, 3), (x.detach() * 9).long()
        parts = [x.scatter_reduce(0, places, x[2:] * 2, "amax"), whole.index_add(0, ids[:4], whole)]
        parts += [whole.scatter_reduce(0, places, whole, how, include_self=False) for how in ("amin", "prod", "mean")]
        parts += [F.embedding_bag(ids, x, offsets, mode="mean", padding_idx=1)]
        weights = x.detach().flatten()[:7]
        parts += [F.embedding_bag(ids, x, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True)]
        return *parts, (x.detach().T * 2).as_strided((3, 2), (4, 1), 1) + 1

    ids, offsets = (torch.tensor(each, device=where) for each in ([3, 0, 1, 3, 2, 1, 0], [0, 3, 3, 7]))
    check(function, leaf(where, 4, 3), ids, offsets)
    assert left_to_pytorch() == []


def test_windows_norms_and_losses_match(where):
    def function(x, w, scale, target):
        windows = [F.conv2d(x, w, scale, stride=2, padding=1, groups=2), F.conv_transpose2d(x, w), F.avg_pool2d(x, 2)]
        windows += [F.adaptive_avg_pool2d(x, (3, 2)), F.interpolate(x, scale_factor=2, mode="bilinear")]
        norms = F.group_norm(x, 2, scale, scale) + F.layer_norm(x, (7, 6)) + F.rms_norm(x, (6,)) + F.instance_norm(x)
        loss = F.cross_entropy(x.mean((2, 3)), target, weight=scale.detach().abs(), ignore_index=1)
        return *windows, *F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), norms, loss

    check(function, leaf(where, 3, 4, 7, 6), leaf(where, 4, 2, 3, 3), leaf(where, 4), torch.tensor([3, 1, 0]).to(where))
    assert left_to_pytorch() == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_loss_stores_nothing_as_large_as_its_logits_but_their_gradient(where, dtype):
    x, target = leaf(where, 16, 4096), torch.randint(4096, (16,), device=where)
    logits = x.detach().to(dtype).requires_grad_()
    with torch.autograd.set_multithreading_enabled(False), pel.profile() as profile:
        loss = compiled(F.cross_entropy)(logits, target)
        loss.backward()
    want = F.cross_entropy(wide := logits.detach().double().requires_grad_(), target)
    tolerance = 1e-5 if dtype is torch.float32 else 0.05
    torch.testing.assert_close(loss.double(), want, rtol=tolerance, atol=0)
    torch.testing.assert_close(logits.grad.double(), *torch.autograd.grad(want, wide), rtol=tolerance, atol=1e-9)
    # The forward pass reads them, and the backward pass reads them and writes the gradient.
    assert sum(launch.bytes for launch in profile) < 3.5 * logits.nbytes


def test_a_large_product_with_rows_of_odd_length(where):
    a, b, bias = (torch.randint(-2, 3, shape, device=where).bfloat16() for shape in [(1024, 16), (1025, 16), (1025,)])
    check(lambda a, b, bias: [a @ b.T, F.linear(a, b, bias)], a, b, bias)


def test_volumes_distances_and_tensors_without_axes_match(where):
    def function(x, w, one, n):
        volumes = [F.conv3d(x, w, stride=(2, 1, 1), padding=1), F.conv_transpose3d(x, w, dilation=(2, 1, 1))]
        volumes += [F.avg_pool3d(x, 2, padding=1, ceil_mode=True, count_include_pad=False)]
        rows = x.detach()[0, 0, 0]
        others = [F.avg_pool2d(x[0], 2, divisor_override=3), torch.cdist(rows, rows, 3), F.pdist(rows)]
        return *volumes, *others, one.softmax(0) + one.max(0).values, torch.addmm(n, n, n, beta=0.5, alpha=2.5)

    whole = torch.arange(4).reshape(2, 2).cpu()  # PyTorch multiplies integers only there.
    check(function, leaf(where, 1, 2, 3, 4, 3), leaf(where, 2, 2, 2, 2, 1), leaf(where, ()), whole)
    assert left_to_pytorch() == []


def test_attention_stays_whole_with_masks_shared_heads_and_fewer_queries(where):
    def function(q, k, v, bias):
        attend = F.scaled_dot_product_attention
        return attend(q, k, v, is_causal=True, enable_gqa=True), attend(q[:, :2], k, v, bias, scale=0.3)

    inputs = leaf(where, 2, 4, 5, 16), leaf(where, 2, 2, 9, 16), leaf(where, 2, 2, 9, 16), leaf(where, 5, 9)
    check(function, *inputs)
    with torch.no_grad(), pel.profile() as profile:
        compiled(function)(*inputs)
    assert sum("attention" in launch.ops for launch in profile.launches) == 2
    assert left_to_pytorch() == []


def test_a_kernel_of_attention_that_is_called_by_name_keeps_its_own_gradient():
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    check(lambda q: [flash(q, q, q)[0]], leaf("cpu", 1, 2, 5, 8))


def test_what_has_no_mapping_runs_in_pytorch_and_says_so(where):
    def function(x, counts):
        spectrum = torch.fft.rfft(x.tanh().T).abs() + 1
        return spectrum.log() * x.lgamma().sum(), F.embedding_bag(counts, x, counts[:1] * 0, mode="max") + 1

    check(function, leaf(where, 8, 3), torch.tensor([1, 1, 2], device=where))
    reasons = "\n".join(left_to_pytorch())
    assert "lgamma.default: Pellucid has no mapping" in reasons
    assert "complex64" in reasons
    assert "it takes each bag's maximum" in reasons
    assert "tanh" not in reasons


def test_sizes_that_depend_on_data_run_in_pytorch(where):
    def function(x):
        q = x.exp()[x[:, 0] > 0][None]
        return [F.scaled_dot_product_attention(x[None], q, q).sum(1) * 2]

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(function, leaf(where, 9, 8))
    assert any("depends on data" in reason for reason in left_to_pytorch())


def test_results_have_eager_strides_and_aliasing(where):
    def function(x, counter):
        counter.add_(1)
        y = x * 2
        return y, y.permute(1, 0, 3, 2)[1:], x.clone(), x.clone(), x[0]

    x = torch.randn(2, 3, 4, 5, device=where).to(memory_format=torch.channels_last)
    counter = torch.zeros(2, device=where)
    ours, theirs = check(function, x, counter)
    assert counter.tolist() == [2, 2]
    assert [y.stride() for y in ours] == [y.stride() for y in theirs]
    storages = [y.untyped_storage().data_ptr() for y in (*ours, x)]
    assert [storages.index(each) for each in storages] == [0, 0, 2, 3, 4, 4]


def test_an_input_with_gaps_is_copied_and_says_so(where):
    check(lambda x: [x.sin()], torch.randn(6, 8, device=where)[:, 1:6:2])
    assert ["leave gaps" in reason for reason in left_to_pytorch()] == [True]


def test_weights_that_change_in_place_are_seen(where):
    layer, x = nn.Linear(64, 64, device=where), torch.randn(32, 64, device=where)
    function = compiled(layer)
    with torch.no_grad():
        for _ in range(3):
            torch.testing.assert_close(function(x), layer(x))
            layer.weight.mul_(2)


def test_an_index_out_of_range_raises(where):
    function, table = compiled(lambda ids, x: F.embedding(ids, x) + x[ids - 1]), torch.ones(4, 2, device=where)
    for bad in (4, -1):
        with pytest.raises(IndexError):
            function(torch.tensor([0, bad], device=where), table)
        assert function(torch.tensor([0, 3], device=where), table).tolist() == [[2, 2], [2, 2]]


def test_indices_that_integers_alone_decide_are_checked_ahead():
    """This is what spares a GPU's host from waiting for the whole graph."""
    table = pel.ones((4, 3), device="interp")

    def fit(ids):
        def results(ids, table):
            return [table[ids[0] * 2], pel.grad(lambda x: pel.sum(x[:, ids[1]]))(table)]

        return pel.jit(lambda *x: pel._core._indices_fit(results(*x)))(pel.asarray(ids, device="interp"), table).item()

    assert fit([[-2, 1], [-3, 2]])
    assert not any(fit(ids) for ids in ([[2, 0], [0, 0]], [[0, -3], [0, 0]], [[0, 0], [0, 3]], [[0, 0], [-4, 0]]))
    assert pel._core._indices_fit([table * 2]) is None
    assert pel._core._indices_fit([table[pel.argmax(table, 0)]]) is None


def test_the_host_runs_ahead_of_a_graph_that_indexes(where):
    if where != "cuda":
        pytest.skip("a processor has no queue")
    function = compiled(lambda ids, x: torch.linalg.matrix_power(F.embedding(ids, x), 2**24 - 1))
    inputs = torch.arange(4096, device=where), torch.eye(4096, device=where)
    for _ in range(3):
        torch.cuda.synchronize()
        result = function(*inputs)
    assert not torch.cuda.current_stream().query()
    assert torch.equal(result, inputs[1])


def test_dropout_follows_the_seed_and_its_gradient_the_same_mask(where):
    function, x = compiled(lambda x: F.dropout(x, 0.25)), torch.ones(20000, device=where, requires_grad=True)
    draws = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        draws.append(function(x))
    assert torch.equal(draws[0], draws[2]) and not torch.equal(draws[0], draws[1])
    assert (draws[0] == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    torch.testing.assert_close(torch.autograd.grad(draws[0].sum(), x)[0], draws[0])
    assert left_to_pytorch() == []


def test_work_is_ordered_with_the_current_stream(where):
    if where != "cuda":
        pytest.skip("a processor has no streams")
    function, x = compiled(lambda x: x + 1), torch.zeros(1 << 24, device=where)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for step in range(5):
            torch.cuda._sleep(20_000_000)
            x.fill_(step)
            assert function(x).min().item() == step + 1


def test_settings_of_other_back_ends_are_refused():
    with pytest.raises(Exception, match="takes no mode"):
        torch.compile(lambda x: x + 1, backend="pellucid", mode="max-autotune")(torch.ones(2))


def _language_model(kind):
    import transformers

    sizes = dict(vocab_size=96, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, max_position_embeddings=64)
    if kind == "gpt2":
        config = transformers.GPT2Config(**sizes, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, use_cache=False)
        model = transformers.GPT2LMHeadModel(config)
        model.loss_type = "ForCausalLM"  # Otherwise it logs a warning, which ends a graph.
        return model
    if kind == "bert":
        still = dict(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
        return transformers.BertForMaskedLM(transformers.BertConfig(**sizes, **still, intermediate_size=48))
    config = transformers.LlamaConfig(**sizes, intermediate_size=48, num_key_value_heads=1, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def _same_training_step(ours, theirs, step, tolerance=1e-4):
    """`step` gives the loss first. Compares its results, each gradient, and the state that it leaves."""
    found = []
    for model in (ours, theirs):
        model.zero_grad()
        results = step(model)
        results[0].backward()
        found.append([*results, *(p.grad for p in model.parameters()), *model.buffers()])
    for a, b in zip(*found, strict=True):
        assert (a.double() - b.double()).norm() <= tolerance * b.double().norm() + 1e-6


@pytest.mark.parametrize("kind", ["gpt2", "bert", "llama"])
def test_transformers_train_with_one_graph_for_all_lengths(where, kind):
    theirs = _language_model(kind).to(where).train()
    ours = compiled(copy.deepcopy(theirs))
    for call, (batch, length) in enumerate([(3, 11), (5, 23)]):
        ids = torch.randint(96, (batch, length), device=where)
        mask = (torch.arange(length) < length - torch.arange(batch)[:, None]).long().to(where)
        for x in (ids, mask):
            torch._dynamo.mark_dynamic(x, [0, 1])
        # A forward and a backward graph, and on a GPU a check of the indices of each.
        before = pel.counters()["graphs_compiled"]
        _same_training_step(ours, theirs, lambda m: m(ids, attention_mask=mask, labels=ids)[:2])  # noqa: B023
        assert pel.counters()["graphs_compiled"] - before == (0 if call else 2 if where == "cpu" else 4)
    assert left_to_pytorch() == []


@pytest.mark.parametrize("kind", ["gpt2", "bert", "llama"])
def test_transformers_infer(where, kind):
    model, ids = _language_model(kind).to(where).eval(), torch.randint(96, (2, 16), device=where)
    with torch.no_grad():
        torch.testing.assert_close(compiled(model)(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-5)
    assert left_to_pytorch() == []


def test_resnet_trains_and_infers(where):
    resnet = pytest.importorskip("torchvision.models.resnet")
    theirs = resnet.resnet18(num_classes=5)
    if not os.environ.get("PELLUCID_TEST_FULL_SIZE"):
        # Each kind of layer once, since compiling takes a while for each new shape.
        theirs.layer1, theirs.layer2[1], theirs.layer3, theirs.layer4 = (nn.Identity() for _ in range(4))
        theirs.fc = nn.Linear(128, 5)
    ours = compiled(copy.deepcopy(theirs.to(where)))
    x, labels = torch.randn(4, 3, 64, 64, device=where), torch.randint(5, (4,), device=where)
    _same_training_step(ours, theirs, lambda model: [F.cross_entropy(model(x), labels)], tolerance=1e-3)
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(x), theirs.eval()(x), rtol=1e-4, atol=1e-4)
    assert left_to_pytorch() == []


def test_pytorchs_own_transformer_layer_under_autocast(where):
    theirs = nn.TransformerEncoderLayer(32, 2, 48, dropout=0, batch_first=True, device=where)
    x, target = torch.randn(2, 3, 8, 32, device=where)

    def step(model):
        with torch.autocast(where, torch.bfloat16):
            return [(model(x) * target).sum()]

    with pel.profile() as profile:
        _same_training_step(compiled(copy.deepcopy(theirs)), theirs, step, tolerance=0.1)
    assert any("attention" in launch.ops for launch in profile.launches)
    assert left_to_pytorch() == []
