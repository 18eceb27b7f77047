"""The copies that a program's own kernels run on."""

import torch

from devshim.backends.directml.host_copies import host_copies


def test_views_overlap_as_on_the_device_and_only_the_written_go_back():
    x, other = torch.arange(6, dtype=torch.int32).cuda(), torch.ones(2).cuda()
    given = [x[:2], x.view(2, 3)[:, 1], x[4:].view(torch.uint8), other, x[:0], torch.zeros(1)]
    with host_copies(given, written=[1, 4]) as lent:
        assert [copy.tolist() for copy in lent] == [tensor.tolist() for tensor in given] and lent[5] is given[5]
        lent[1].fill_(9)
        lent[3].zero_()
        assert lent[0].tolist() == [0, 9] and lent[2][0] == 9 and lent[4].is_cpu
    assert x.tolist() == [0, 9, 2, 3, 9, 5] and other.tolist() == [1, 1]
