"""PUT as its description reads, in plain operators on the weights of dstrain's modules, and loops that train it."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange

from dstrain.config.schema import Config
from dstrain.data.loader import BatchLayout, TrainLoader
from dstrain.solver.task_and_data import build_task_and_data


def whole(codec, known):
    return (F.avg_pool2d(known.float(), codec.patch) == 1).flatten(1)


def black(images, known):
    return images * known - (~known).float()


def residual(blocks, x):
    for block in blocks:
        x = x.relu() + block.widen(block.narrow(x.relu()).relu())
    return x


def encode(codec, images):
    patches = F.unfold(images, codec.patch, stride=codec.patch).mT
    return codec.encoder.head(residual(codec.encoder.blocks, codec.encoder.embed(patches)))


def quantise(codec, features, is_whole):
    codes, features = codec.codebook.codes, features.detach()
    distances = features.square().sum(2, keepdim=True) + codes.square().sum(1) - 2 * features @ codes.T
    in_first_book = torch.arange(len(codes), device=codes.device) < len(codes) // 2
    return distances.masked_fill(in_first_book != is_whole[..., None], math.inf).argmin(dim=2)


def decode(codec, vectors, images, known):
    decoder = codec.decoder
    guides = [decoder.reference[0](black(images, known).contiguous())]
    for layer in decoder.reference[1:]:
        guides.append(layer(guides[-1].relu()))
    x = residual(decoder.blocks, decoder.embed(vectors.mT.reshape(guides[-1].shape).contiguous()))
    for layer in decoder.ups:
        guide = guides.pop()
        mask = F.interpolate(known.float(), guide.shape[2:], mode="nearest")
        x = layer((x * (1 - mask) + guide * mask).relu())
    return x


def discriminate(discriminator, x):
    for number, layer in enumerate(discriminator.layers):
        sigma = torch.dot(layer.left, layer.weight.flatten(1).mv(layer.right))
        x = F.conv2d(F.leaky_relu(x, 0.2) if number else x, layer.weight / sigma, None, layer.stride, 1)
    return x.float().sigmoid()


def cross_entropy(chances, real):
    return -(chances if real else 1 - chances).log().mean()


def gram(maps):
    return maps.flatten(2) @ maps.flatten(2).mT / maps[0].numel()


def generator_loss(task, batch, late):
    """The loss, and the true image, the made one, its features and their tokens."""
    codec, holes = task.model, (~batch.known).float()
    truth = black(batch.images, batch.intact)
    features = encode(codec, truth)
    tokens = quantise(codec, features, whole(codec, batch.intact))
    codes = codec.codebook.codes[tokens]
    made = decode(codec, features + (codes - features).detach(), truth, batch.known).float()
    a, b = (made + 1) / 2, (truth + 1) / 2
    down = F.l1_loss((a[:, :, 1:] - a[:, :, :-1]).abs(), (b[:, :, 1:] - b[:, :, :-1]).abs())
    across = F.l1_loss((a[..., 1:] - a[..., :-1]).abs(), (b[..., 1:] - b[..., :-1]).abs())
    loss = F.mse_loss(features, codes) + F.l1_loss(a, b) / holes.mean() + 5 * (down + across) / 2
    if late:
        loss = loss + 0.1 * cross_entropy(discriminate(task.discriminator, made.clamp(-1, 1)), real=True)
    if late and (losses := task.perceptual):
        a = a.clamp(0, 1)
        maps = [losses.network(((x - losses.mean) / losses.std).contiguous()) for x in (a, b, a * holes, b * holes)]
        loss = loss + 0.1 * sum(F.l1_loss(maps[0][name], maps[1][name]) for name in losses.content_layers)
        loss = loss + 250 * sum(F.l1_loss(gram(maps[2][name]), gram(maps[3][name])) for name in losses.style_layers)
    return loss, truth, made.detach().clamp(-1, 1), features.detach().float(), tokens


def codec_update(task, batch, generator, critic, late, autocast=torch.enable_grad):
    """The generator's step, then the discriminator's on the same images, then the moving averages."""
    with autocast():
        loss, truth, made, features, tokens = generator_loss(task, batch, late)
    generator.zero_grad()
    loss.backward()
    generator.step()
    if late:
        with autocast():
            real, fake = (discriminate(task.discriminator, images) for images in (truth, made))
        critic.zero_grad()
        ((cross_entropy(real, True) + cross_entropy(fake, False)) / 2).backward()
        critic.step()
        for layer in task.discriminator.layers:
            matrix = layer.weight.detach().flatten(1)
            layer.left = F.normalize(matrix.mv(layer.right), dim=0)
            layer.right = F.normalize(matrix.T.mv(layer.left), dim=0)
    book = task.model.codebook
    chosen = F.one_hot(tokens.flatten(), len(book.codes)).float()
    book.counts = 0.99 * book.counts + 0.01 * chosen.sum(dim=0)
    book.sums = 0.99 * book.sums + 0.01 * chosen.T @ features.flatten(0, 1)
    total = book.counts.sum()
    book.codes = book.sums / ((book.counts + 1e-5) / (total + len(book.codes) * 1e-5) * total)[:, None]


def predict_tokens(predictor, features, hole_shares):
    x = predictor.embed(features) + predictor.position
    if predictor.hole is not None:
        x = x + hole_shares[..., None] * predictor.hole
    for block in predictor.blocks:
        normed = block.attention_norm(x)
        maps = zip(block.qkv.weight.chunk(3), block.qkv.bias.chunk(3), strict=True)
        q, k, v = (rearrange(F.linear(normed, *one), "b n (h d) -> b h n d", h=block.heads) for one in maps)
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        attended = (scores if predictor.nearness is None else scores + predictor.nearness).softmax(dim=-1) @ v
        x = x + block.merge(rearrange(attended, "b h n d -> b n (h d)"))
        wide = F.linear(block.mlp_norm(x), block.up.weight, block.up.bias)
        x = x + F.linear(wide * torch.sigmoid(1.702 * wide), block.down.weight, block.down.bias)
    return predictor.head(predictor.norm(x))


def hole_shares(codec, known):
    return 1 - F.avg_pool2d(known.float(), codec.patch).flatten(1)


def transformer_loss(model, batch):
    codec, is_whole = model.codec, whole(model.codec, batch.known)
    targets = quantise(codec, encode(codec, batch.images), torch.ones_like(is_whole))
    features = encode(codec, black(batch.images, batch.known))
    codes = codec.codebook.codes[quantise(codec, features, is_whole)]
    features = torch.where((is_whole & (batch.chances[:, 0] < 0.3))[..., None], codes, features)
    logits = predict_tokens(model.predictor, features, hole_shares(codec, batch.known))
    return F.cross_entropy(logits[~is_whole], targets[~is_whole])


@torch.no_grad()
def complete(model, images, known, chances, rounds, top_k):
    """One image at a time, and one patch after another."""
    codec, results = model.codec, []
    for image, mask, numbers in zip(images[:, None], known[:, None], chances.tolist(), strict=True):
        features, shares = encode(codec, black(image, mask)).float(), hole_shares(codec, mask)
        tokens, quota = quantise(codec, features, shares == 0), math.ceil(int((shares > 0).sum()) / rounds)
        while len(missing := shares[0].nonzero()[:, 0]):
            logits = predict_tokens(model.predictor, features, shares)[0].float()
            for patch in missing[logits[missing].amax(dim=1).argsort(descending=True)[:quota]].tolist():
                values, candidates = logits[patch].topk(top_k)
                place = int(torch.searchsorted(values.softmax(dim=0).cumsum(dim=0), numbers[patch]))
                tokens[0, patch] = candidates[min(place, top_k - 1)]
                features[0, patch], shares[0, patch] = codec.codebook.codes[tokens[0, patch]], 0
        results.append(torch.where(mask, image, decode(codec, codec.codebook.codes[tokens], image, mask).clamp(-1, 1)))
    return torch.cat(results)


def task_and_batches(tree):
    """A config's fresh task, and its whole global batches."""
    config = Config.model_validate(tree)
    data, size = build_task_and_data(config, pretrained=False), config.dataloader.global_batch_size
    layout, cpu = BatchLayout(0, 1, size, size), torch.device("cpu")
    loader = TrainLoader(data.train_set, layout, seed=config.seed, device=cpu, num_workers=0)
    return data.task, [update.micro_batches[0] for update in loader.updates(0, config.solver.max_iterations)]


def optimizer_for(settings, module):
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[settings["optimizer"]["target"]]
    return kind(module.parameters(), **settings["optimizer"]["params"])


def train_codec(tree, start):
    task, batches = task_and_batches(tree)
    task.model.load_state_dict(start)
    generator = optimizer_for(tree["solver"], task.model)
    critic = optimizer_for(tree["solver"]["parts"]["discriminator"], task.discriminator)
    for step, batch in enumerate(batches):
        codec_update(task, batch, generator, critic, late=step >= task.late_losses_from)
    return task.state_dict()


def train_transformer(tree, codec_weights):
    task, batches = task_and_batches(tree)
    task.model.codec.load_state_dict(codec_weights)
    optimizer = optimizer_for(tree["solver"], task.model.predictor)
    for batch in batches:
        optimizer.zero_grad()
        transformer_loss(task.model, batch).backward()
        optimizer.step()
    return task.model.state_dict()


def lively_codec(codec):
    """With codes among its features, as after some training. From random ones, all patches take the same."""
    with torch.no_grad():
        for parameter in codec.encoder.parameters():
            parameter.mul_(2)
        book = codec.codebook
        colours = (torch.rand(len(book.codes), 3, 1, 1) - 0.5).expand(-1, -1, codec.patch, codec.patch)
        book.codes.copy_(codec.encoder(colours)[:, 0])
        book.sums.copy_(book.codes)
        book.counts.fill_(1)
    return codec
