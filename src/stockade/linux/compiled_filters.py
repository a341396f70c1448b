"""Made from seccomp.py by `make filters`, so that no host needs libseccomp. Do not edit."""

RULES_DIGEST = "af23518b14de6b9081f4f9cd1fe8eedb384a50bfa058d4a3b991d3397f925331"
# Compressed, and in base64.
PROGRAMS = {
    ("x86_64", "allowlist"): (
        "eNo11gVwVVcQBuD/xN0fBH9Y0AINIUI8QWIEd21LcSjukOCFIi3Qlk6HuuBWCiUkIdR9OnV3p+6e7v57eW8yX+a9u/edc+7Zs+sHECR/PiAw"
        "D2jww159gAChwAeHRnmF2MfVPqTyHx+ulG/UXrzQh54IpD28+12BYNodIbQbQmlXhNEuCKedEUE7IZKmIIp2RDTtgBjaHrG0HeJoW8RTPxJo"
        "GyTS1kiirXRO8tcSTWgLNKXNkUybyVtNlk/UpnKF2kQiVL2DmiR3VBPlF9QE+Gm8jECNkxGpsTJCNUZGrEbLDNQomZEaKTNUI2TGarisgBom"
        "K6KGygqpIbJiarCsoBokK6oGygqrAbLiqpMnwOfm9InY82ms8qERvfn5f0ij/+qzFP9BOv0bGfQvZNI/kUX/QF/6O7Lpb8ihvyKX/oI8+jPy"
        "6U8ooD+ikP6AIvo9iul3KKHfopR+gzJ6CeX0a1TQrzCIfolK+gUG088xhH6GofRTDKOfYDj9GCPoRxhJP8Qo+gFG0/cxhr6HsfRdjKPvYDx9"
        "GxPoW5hI38Qk+gYm09cxhb6Gq+iruJq+gmvoy5hKn8G19CVMo09hOn0RM+gLmEmfxyz6HGbTZzHHi59Ln8Y8L/46+iTm0yewgD6OhfQxLKKP"
        "YjG9iCW0AUvpBSyj9VhO67CC1mIlPY9VtAar6TmsoY9gLT2LKnoG1fRhrKOnsZ4+hA30FDbSk9hED2ALPY6t9Bi20aPYTo9gBz2MnfQQdtGD"
        "uNGLv4k+iN30Aeyh92MvvQ8303txC70Ht9K7sY/ehdvpndhP75C3ul++UffKleoeuYO6W+6o3ia/oO6TX1R3yQjUnTIidYeMUN0uI1ZvkBmo"
        "22RG6laZoXq9zFzdghN0s6yUxdd48ee9+Fovvs6Lr/fiL3jxDV78RbpJnrS6UZ68ukF2grpedoa6TnaKWi07R62SnaSulZ2lrpGdpq6Wnaeu"
        "kp2orpSdra6QDFCXS0aoyyRD1KWSMeoSySB1sWSUukgyTF0oGacukAxU50tGqtMlQ9V5krHqXMlgdY5ktDpbMlydJRmvzpQTQJ0hJ4LFX6LT"
        "5CRRJ8pJpE6Vk0kdLyeVOk5OLnWsnGTqFDnh1Mly4qmT5AS0+EY6Ac5ZfICz+EBn8UF0DILpaITQUQilIxFGRyCcDkcEHYZIOhRRdAii6WDE"
        "0ErE0kGIoxWIp+VIoGVIpKVIoiXw0YFIpgPQjPZHc9oPLWgxWtIitKKFaE0L0Ibmw0/z0Jbmoh3NQXuajQ60LzrSLKTQTHSiGehM09HFWR3v"
        "StPQzVkd705T0cNZHe/prI73ctYHpDrrA3p78WnO+oA+zup4urM6nuGsjmc6q+NZzvqAbGd9QI6zPiDXWR+Q58XnO6vjBc7qeKEXX+Ssjhc7"
        "6wP6OesD+jvrAwY46wMGevElXnypsz6gzIsvd9YHVDjrAyqd9QEHnNXxg87q+CFndfywsz7giLM+4KizOn7MWR0/7qyOn3BWx0968ae8+NPO"
        "6vgZZ3XcSYzGn/Xiz3nxNV58rbM+oM5ZH1DvxaXItZf7gMv92v9tIx/6"
    ),
    ("x86_64", "refusals"): (
        "eNp1lM1Kw0AUhU/S1FZbbawdqRg1/hRadCO0UBBKRKEgCP7UjUVFfAkXgt3oyp2IC8Fn8c3qnTtJmJkmA+lHTm/OnXOHJATg0SWA3wHwF0Kt"
        "HuAQItJ/prSIHmmQ/zdU/Tfie5/vP78cZgE3TBe3TAdjVT//FtcHdI3iPqR/JD7NRC9L/Z5p6J7Ux++KPRQcyS6qTJT8bP+J7i9wjd2R5BUC"
        "5uVLnYlmX8unPf+s54x1mssZ09JDgSHT0n2BU6allwWOmZbuCQyYlu4KHDFN3aV99p8Use5mz+FhZs6I+Fwkpb5n1s8l9aFxLvvpuYTGubSZ"
        "un+kfC6iuNbyP8/238rxD4aKCBwn0+9kxs/Kd5CTr230r6X920b/apovNPN1k3yW/2G2fyHHnwbrqU05KMr7Tsd833bM9w2er81VKKT7m63f"
        "lsmIIZag5rzI3JTJiBuoqOeKC5pvC2tJHlf3b2EVy4a/kIOm34aMR1xBiVnnTIKqi0w//t7U5CS4n2v0q+T0K1v9SoA2nxa7m8/5rLtMPmxM"
        "XyXvqFbyMSatyT/TnDqk"
    ),
    ("x86_64", "fork_server"): (
        "eNolzDEOgCAMheG/ihgSBxd2LuFqvJneg1knvYCTN8NSXtJ8adM2AU4rwrTCl2hZQJRN56FoIiPZ9jynOXCZjlmqPbfZ8ZjCq3r7Vvaq6E3r"
        "OX4lFAzG"
    ),
    ("x86_64", "sandbox"): (
        "eNo1zj0OgkAQhuF3CWiComsCsd3C2kpa4yG8j97DWiu4gJU3w5lvYZLJk2/2NwGldQfHK/wSuXoIxs3m7WTVceClfZG33PORO2JwGy5yyyA3"
        "jLLmK6nPpt/fWt/nd2y+dn0ec67CnE85F8t6Ug46t8I/WEmYHlmef58+D2Q="
    ),
    ("x86_64", "pinned"): (
        "eNo1zj0OwjAMhuE3iBap/DQgIjFmYGaCFXGI3qfcgxkmuAATO4cq9pdiyXr0OYmcDEytE+zO8MmUOkEwLjZPg1Viw0331txl5CFbvnJFDO6S"
        "o1zwlHNesuEtaQ6m79lad+M+m89cn8eSqzDmfcmT/3lWDnpX4x+tJAx9kesPcFcQWA=="
    ),
    ("x86_64", "watched"): ("eNpTYGBgYAFiUQYGdjsGhgMKDBBgysDACKQcgOIs/4FAlIGJQRasjpHBHijDBlb1vx5EqzGwQvkMDQBR9Qiv"),
    ("x86_64", "on_disk"): ("eNpTYGBgYAFiUQYGNjsGhgMKDBBgysDACKQcgOLM/4FAFMiVBYqwgWX/14PoeAZWKJ+hAQAZjwiQ"),
    ("x86_64", "first_process"): (
        "eNpTYGBgYAFiUQYGfjsGhgMKDBBgysDACKQcgOI8/4FAFKjKDqyOmaERTDMxnADTjAyvIPpZNYE6QPpFgDgEag5QnAlEg8QFoOpBBrOBZf/X"
        "g2hGBlYon6EBAPBmDAk="
    ),
    ("x86_64", "shared with the host"): (
        "eNptlM1LG0EYxp/ZxBVCY2N1aYNGV038rgipimDFj4ugBxW1vbT2InhQPAheLK3HKhZ6L5T+IbamH9Z/wkP/hB49iOk7z0zIzmYXlh/z7Dx5"
        "P+adhADS8gbAl1mgEsI8E4ASzIn+uSpPgDYUuO8RushWdJM5zJEPMU+2YIHMYpEcwQU5jG/kEL6Tg7gkB1Ah+/GDLOEnWcQvsg+/yV5ckT34"
        "Q4a4NnmrG6Evbz+aZF1AQVH3PdF0PZ3ybti6RH8Hqz+xeor62+OUrWPU7PPH7L6i6z+q+cO6Hkrdh4bwlUr0HcR9Jt7+niGay9Y36vp2a75B"
        "Jx52NHXd26wb/ke7r931v6n5c1xvwyNfv1Lm+4Ol5D6lo30K8BJeWvMFvwTYkk7VfSXrFN961FfC2mqG+/F4MjnOihtnGS3KzNWQ+d7kJ5+D"
        "F+1ngAznsv47cg7JvpTre45ZcgZ51z8NO1cw/Z3KJef/LD5PeqADlElH/6v1ceBrTP+n9afAp5h+Z+4NzmP6vbk3OIvmW4R3au6LOrX7qube"
        "4INd35p7g5NoPl2cEOf3ua8DcuQJcWW1FdMZRzqxGc27DViN1tcK/Uehz1W3oDFelgPeWH+GB9iYRzN0aY15pCnW6+OY2HOsvtdUcp6aeUt5"
        "Tv4DcWlZ9Q=="
    ),
    ("x86_64", "Linux without IP"): (
        "eNp11wV4lVUYB/D/udtgMGLERw64xGADBCRHj+5uEJEW6RSLDkFELEBREVGkSwRpDBDB7m4M7G7wff/vGdx72cYzfs89+95zvtPvDQOIl98A"
        "2NkMOBaG/dQDnJAp5dvOy0+AWVjD527CI/RGbKA3INmp16MuvQ5b6Uxso9fiAEW81Amtv6i1tw7+czI/37/W0Tj0oSEMpA6D7Pk8C/3zKfLb"
        "27+nlK/MqqdEVnmill9No8rjtXzkCrM54vhezZDP3i93cvb1L42sP8BgVOytXoEUOmhR4d72fjXcxf5FxM+L7ifmOP+5kn3ulfX3sI1rDx9X"
        "IgPZ1jczsj5fLvPUkcaUhwO0ozHlyQFa05jyxAAtaEx5vI6TGlMeCtCYRpeH5D0zhpsoHcp+XIdcMm/I5DiqWeMT8XyuyHG6OM/VLsxzOGqe"
        "02hk/ZlWT/fMiPGPqL9L9vWXy6H+lHYmUpzLtr5Wl9QX07/qOfQvLar9ghfaT4tqP9+F/oWj+1c3q38x9V+eff1xOdQvAxtvL+WQoJ/T06P3"
        "b4WYdR2fHL2uK0Wv69jny2vPxDAKwMY5Py2rPRPLIMniEvJG1JuKkln9CUXWn4piKBRVf6ADLf8X1e6JRZCbFmafAnk6gSb786+gjgTbC0W1"
        "l5RDe4kx7eUGIsYnlbVHxyWzPET1r9qevstg+aQO9crPnPDFczkph3M50c5lJMTMS1z0OIeQ15+jId9uyLebQ3txMe2FrD0HbS/r+QBVff/S"
        "Yed2Gh8MUMWPY2VfX6of50p+3Cv6eajg56W8n6ewf89yft4vrgNbFyl+nZT266aU719JzkMgu7wwLS4zrRbz46H/bB0U8+uguF8HJfw6KOnX"
        "QSm/DkrTAjyvAmm9DGy/laVJeiKIef26ziM9UBO5wHUdVKS5/D5IkBFQ42VEbL9V8fOS5ucl3cbdVfXzApyfHeC8nmxSfo77OMB/uIz+ixr0"
        "H9Skf6MW/YsbPMCfqE3/QB36O+rS33QuxV9Rn/6CBvRnZNCf0JD+iEb0B57sAb5HE/odmtJveRME+EZuUPWsP3e+5s0R4Cu0pF/yAAzwBdrT"
        "M+hAP+dNFeAzdKKfojP9hAdwgI/RlX6EbvRDdKcfoAd9Hz3pe7w4A7zLMyvAOz5veBt96VvoR99Ef/oGBtDXfV7xms8rXpWbXH1F9qH6Mq6k"
        "L/GCCvAirqIvyH5Rn8cwehrD6SmMoE9hJD2JUfQYRtMTmomIxzGGPoNr6NMY6+PG0Scx3sdNoEcxkR7BJHoYk+khTKEHMZUewDS6H9PpE5hB"
        "90nmpe5lwhDgccnM1D2SqamPSeam7pZMTt0lmZ26UzI9dQdm0+2YQ7dhLt3KhCbAFsynm7GAbsJCug6L6aNYQjcwgQoka1xGH8atdD2W04dw"
        "m49bQR/E7XQt7qAP4E7LD3EXvQ930zVM/ALci1X0Hqymq+VJdZVEqiulRnU5E85AWl9Pl8mbqLfIm6pLsZEukZ6oN0vP1MXSU3WR9FxdKCOh"
        "LpARUufLiKnzZEQt7oCPO+jjDvm4wz7uiI876uOO0bmyAtQ5siLU2bJC1FmyYizvPu7z7hM+734WlnefhOXdz8Hy7lOwvPs0nSErVp0uO0Cd"
        "JjtFnSo7R50iO0mdLDtLnSQ7TZ0oO0+dIDtRHS87Ux0nO1UdKztXHS47WR0jO9vy7jN0tOx8dZScBMy75WRQR8hJYXFn6TA5SdShcuKoA+TE"
        "UofICab2kxNN7SsnnNpHTjzm3XISqgPlZLS4c7S/nJwW55zFhZzFWb7fG/G0FxJoT+SiPZCbdkci7YY8tCvy0i5Iop3994VOyE87ogDtgIK0"
        "PQrRdihM26IIbYOitDUC2golaEuUpC1QimaitLPvJyn++0kZ2hRlaROUo40Rpo1QnjZEBZqBirQBKtH6SKX1UJnWRRVaB2m0NtJpVVSltVDN"
        "2X1endZADWf3eU1n93ktZ3l3bR9Xx1keUM/ZfV7f2X3ewNl9nuHsPm/oLA9o7CwPaOIsD2jq45r5uObO7vNMZ/d5C2d5QEtn93krZ3lAa2d5"
        "QBtneUBbH9fOx7V3lgd08HEdneUBnZzlAZ2d5QFdneUBG53d55uc3eebnd3nW5zd59ud3ec7nN3nO53d57t83G4ft8e+T7q9LjJ/TsA+H7ff"
        "xx1ylgccdpYHHPHPV76Ql52fnZVv/Q9icWg8"
    ),
    ("x86_64", "brokered"): (
        "eNpt0dlKw0AUBuB/SlOtWlQwUlE0iiitoKgt1KUiKKKCF4oL2Lrv+76CqOCt4gt47xt466Xgm+gzuEz+mWoSEghf5sycM5kzFoCgfE3gpgd4"
        "taCeJCAkvTJ+9SMfE5eIcd0F4vQcTfQMrfQUbfQE7fQYCXqEFD1EBz1AJ91HD93DJN3FFN3BNN1Ghm4hSzcxQzcwS9dxS9dwR1fxRlfwQZfx"
        "SZfwRRfxTRcQFLbzMOgcwnQWRXQGUZqFRTNooNOIUYhnaUjWaoBhj0MB+W33rUq+47p/Mj4BHY/+xWtlfHRMzQt7DfOT/vkj3vwA40PDShiD"
        "/nkDzjwTff35NI57GsCD3v9RrQ++6/VlapzO5Zdw3N2l64aEUPF6936p3HrLdc5EUs8bef55rc48E80tKh5GRPU5Ly18zxf39kWdD4229r0I"
        "fS8v/vvWef9X9bO6Rvc1HHH0w5FX6e4LKkod/ZfjcnffzTKdV/DkX6/UU6846K4XcddDIfT5oM4Xbhauewu46xnIjes985a+//96r9fKHy1u"
        "fgGgMUDm"
    ),
    ("x86_64", "Linux with IP"): (
        "eNp11weYTUcUB/D/PLssq6xytV08ZdlFEHX11XvvRESP6DXSWD1ERBoSSUQkorcI0aUQIb33LkV67+Sc/5nlvWc93/p9b/aeuXdm7sw5GwYQ"
        "Jz8BsKMZcDQM+9QDnJAp7VvPySfALKzmdTfhEXoj1tMbkOTU61GXXoctdCa20muxnyJO+oT2X8zutxb+exK/37/G0VzoQ0MYSB0G2fV5F/jr"
        "U+Snt39OaV+R3U/J7PYEbb+aRrXHafvI5WZz5OJzNUN+e748STn3vySy/wCDUbG3egVS6KCFRXrb89VwF8YXET83epzIcv57JfveK/v3YZvX"
        "Hj6uZAZy7G9mZH++XdapI41pDwdoR2PakwK0pjHtCQFa0Jj2OJ0nNaY9FKAxjW4PyXNmDDeRHMp5XodctG7I5Dyq2fMTcX3uyHm6sM7Vzq9z"
        "OGqd02hk/5nWT/fMiPmP6L9Lzv2Xu0T/Ke1MpDiXY3+tLuovZnzVLzG+tKj7Fzp//7So++c/P75w9PjqZo8vpv/Lc+4/1yX6l4mNs4dyiNfv"
        "6enR+7dCzHsdlxT9XleKfq9jry+vIxPDKAib5wK0rI5MLINEi4vPF9FvKkpljycU2X8qiqNwVP+BTrT8X0yHJxZFHlqEYwrk6nia5M+/QjoT"
        "vF8o6n6Jl7hfQsz98gAR85PK3qPjktgeovpbvZ8+y2D5pg71yicrfOFczhVzLodsvzvouZx9fYCq/n7psHM0jRcGqOLHVdn3l+rHXcnPQ0U/"
        "LxX8PJX38xZGPr8uiTHrYuuU4tct2a9jaT8PpTgvgey6IrSEzLxa3L83+s/WpbhflxJ+XUr6dSnl16W0X5dkWpDnRyB3LwN7/8vSRN2hYj7/"
        "nuWVEagJfOF0XSrS3P69jJcZUONkRuz9r+LzTZrPN+k2766qXx/g3OwA5/Skkfaz3FcB/sNl9F/UoP+gJv0btehf3HAB/kRt+gfq0N9Rl/6m"
        "ayn+ivr0FzSgPyOD/oSG9Ec0oj/wpA3wPZrQ79CUfsuTOcA3ktHUM/4c+JoneYCv0JJ+yQMpwBdoT0+jA/2cmSPAZ+hEP0Vn+gkPxAAfoyv9"
        "CN3oh+hOP0AP+j560veYyAK8yzMkwDs+j7+NvvQt9KNvoj99AwPo6z7Pv+bz/KuSWdVXZF+oL+NK+hITRoAXcRV9QfaL+jyG0VMYTk9iBH0K"
        "I+kJjKJHMZoe18pAPIYx9BlcQ5/GWB83jj6J8T5uAj2CifQwJtFDmEwPYgo9gKl0P6bRfZhOn8AMulcqIXUPE3iAx6VSUndL5aQ+JpWUuksq"
        "K3WnVFrqDqm81O2YTbchi27FHLqFBUaAzZhHN2E+3YgFdC0W0UexmK5nQRNIFbeUPoxb6Tosow/hNh+3nD6I2+ka3EEfwJ1Wr+Eueh/upqtZ"
        "iAW4FyvpPVhFV8mV6kqJVFdIj+oyFoCB3H0dXSpPot4iT6ouwQa6WEai3iwjUxfJSNWFMnJ1gcyEOl9mSJ0nM6bOlRm1uP0+7oCPO+jjDvm4"
        "wz7uiI87SufIG6BmyRuhzpY3RJ0lb4zVwcd8HXzc18HPwurgE7A6+DlYHXwSVgefojPkjVWnyw5Qp8lOUafKzlGnyE5SJ8vOUifJTlMnys5T"
        "J8hOVMfLzlTHyU5Vx8rOVYfLTlbHyM62Ovg0HS07Xx0lJwHrYDkZ1BFyUljcGTpMThJ1qJw46gA5sdQhcoKp/eREU/vKCaf2kROPdbCchOpA"
        "ORkt7iztLyenxTlncSFncVZ/90Yc7YV42hO5aQ/kod2RQLshL+2KfLQLEmlnX793QgHaEQVpBxSi7VGYtkMR2hZFaRsUo60R0FYoSVuiFG2B"
        "0jQTyc7+Xkjxfy+UoU1RljZBOdoYYdoI5WlDVKAZqEgboBKtj1RaD5VpXVShdZBGayOdVkVVWgvVnOXz6rQGajjL5zWd5fNazurg2j6ujrM6"
        "oJ6zfF7fWT5v4CyfZzjL5w2d1QGNndUBTZzVAU19XDMf19xZPs90ls9bOKsDWjrL562c1QGtndUBbZzVAW19XDsf195ZHdDBx3V0Vgd0clYH"
        "dHZWB3R1VgdscJbPNzrL55uc5fPNzvL5Nmf5fLuzfL7DWT7f6eN2+bjd9ved2+Mi69l47PVx+3zcQWd1wCFndcBhf33l83XZudnZ9db/feBg"
        "Wg=="
    ),
    ("x86_64", "brokered, pinned"): (
        "eNpt0dlKw0AUBuB/StNatWjBSEXRKKK0guJSqLsogoIXCqLY1l3c911BVPBW8QW89w289VLwTfQZXCb/TDUJCYQvc2bOmcwZC0BQviZw0we8"
        "WlBPChCSARm/+pGPiUskuO4CSXqOJnqGVnqKNnqCdnqMDnqEND1EJz1AF91HH93DFN3FNN1Bhm4jS7eQo5uYpRuYo+u4pWu4o6t4o/14pyv4"
        "oMv4pEv4oov4pgsICtt5GHQOETqLYppDnGZh0Qwa6AwSFOJZGpK1GmDY41BAftv9q5LvpO6jqT/tePwvXivj4xNqXthrmJ/yzx/z5gcYHxlV"
        "whjxzxt25pkYHCqgCdzrfR/UuuCjXlemxr35vFKOe7p1vZAQKl7v3iedX2+5zteR0vNG2D+v1ZlnorlFxSOIqv6Ge4XvuZLefqhzodHWvg+h"
        "7+PFf9867/+qPlbX6H5Goo5+OPIq3X1BRczRdzkud/fbLNN5hU/+9WKeeiVBd72oux6KoM8Hdb5Is3DdW8Bdz0B+XO+Zt/T9/9d7vVb+aHHz"
        "C5VwQQ0="
    ),
    ("x86_64", "gVisor without IP"): (
        "eNp1lwd8VEUQxr+9XCAQSigPKQGOEkgAEalBWihKlSIoKCoqdkBpKlggoiAWsGPvDQSkqSgCgr333hsW7L2DM99M4N6ZXH7J//c2O7Nvd6d8"
        "lwKQlN8I2NAb2JKCfboAQVAi4+t3yifCQlzHeefhDnIB7iTnIy8oz0Vn8hysIOdhJXk2NpBIik+o/7q23nL4cx6f71oWyCR6k1liqUzgKTJg"
        "u9llF4Xdfsb4+8r4TXF/028I7udA93OI+xlv86vM9/n5cT9LyvzULxvP0fHjydh4UsePucTYB1ncZ29Us/1Wzivf/wXp/iMchhZjlIcinxy/"
        "oPYYe7/25e9zXnyfKA3+3NKeR5f9P8XnM0e5Xf1ilOtvVro/H5d7H0JmjKciDCQzxvMiDCAzxnMi9CUzxpMRbxnJjPFEhB5kfDwh71k80YhG"
        "ifLPdcL/7g0lPEdl2fmkza+Ufk6777ntrntOxe65kEz3X2J+RpaknX+a//3L99+0Av/5A43ID6Fcf/3/5y9jf+0q2F9hbP2au9YvjK1fbdf+"
        "UvH9dS7bX4b/vcv3n1WBfznYpL1UQLY+FxXF60HzjLhO5sXjumU8rjPnN9OdCVOoATvn6mQT3ZmwMXK9flRN81uABmX7SaT7L0A91Ir5j/Sg"
        "5W9d3Z6wDiqTtbmnSGZnk3leT2vqSXC9RGy93ArWy8lYrzKQdj4F9B63y+N4gtT/6nr6LofJk/JIp3xKU7vrfG4FdT7H6rzU1/i9ZMXPOYGq"
        "XkcTvm7C161gvayM9RK2XoCuVzY/QhvfXxGsbhdyYoTWfo6t3F+Bn3NLP/cWfg/N/V6a+T2l/D2b+r3vjgOLi3yPk0YeNw19fw14D5FkeW1y"
        "D7lpZT0/D/2xOKjncbCHx0F9j4MGHgcNPQ4akTVYryJZvTEs35qQuVoRhFU9rqvIDpQ5DHCNgxZkJc+DbDkB65OtvL+19nsp9HspsnMPbfxe"
        "gJ1zI+zUyibjO5jHEf7FnuQ/aE/+jb3Iv9CB/JMJHuEPdCR/RyfyN3Qmf9W7FP6CruTP6Eb+hGLyR3Qnf8A+5Pes7BG+Q0/yW/Qiv/F+/7V0"
        "UOV2rztfsXNE+BL9yC9YACN8jkHkNgwmP2OnivAphpKfYBj5MQtwhI8wnPwQI8gPMJJ8H6PI93AA+S4bZ4R3WLMivO264S0cRL6JseQbGEe+"
        "joPJ11xXvOq64hXp5MqXJQ+VL+Fw8kU2qAgv4AjyeckX5XM4inwWE8lncDT5CI4hn8Kx5BYcRz6hSkT4OE4gH8OJ5KOY5HaTya2Y4nYnkQ/j"
        "ZHIzppKbMI3ciOnkQ5hBbsBM8kGcQj6AU8n1OI28n4Ihwn2YTd6L08l1OINcizPJNTiLXI055CrMJe9BKbnS9d0KCppI5OA55N2iJJXLMJ+8"
        "RRQn9SHOJ++kgIpEhV5E3o5F5G1YTN6Ki93uEvJmXErehMvIG3E5eQOuIK/HleR1FH4RrsVV5DW4mrxaZiqvEkvlEvGoXCwrKBfJysqL5E2U"
        "F8qbKi/AUvJ82YlyoezM9PNy188rXD+vhOnnVTD9vBqmn9e53Qa3e8jtNrrdJrfb7HYPu90WmO7eSpZKRCjnSoQo50jEKM+SCKI+lIhSnoEn"
        "ydNdb8/G0+QsiUjlaRKhylMlYpWnSAYoZ0qmKGdI5lB3SyYpp0lmKadKpilPlsxTniSZqJwimamcLJmqnCSZq5womaw8QTLbdPc28jjJfOWx"
        "Ugmou6UyKI+WSmF29v3gKKkkyiOl4igPloqlnCAVTDlWKpryIKlwygOl4lF3SyVUHiKV0ex2kOOkcppdCGaXCGZnen8MkuRoZJMHoBI5CpXJ"
        "kcghR6AKORxVyf2RSw7z7wtDUZ0cghrkYNQkB6EWORC1yf1Qh9wXdckBiMj+qE/2QwOyLxqSJWgU7PtJvn8/aUz2QhOyJ5qSPZAi90Ezsjua"
        "k8VoQXZDS7IrCsguaEV2RmuyEwrJjigi26AN2QFtg/XzdmR7tA/Wz/cK1s87BNPdHd2uUzAd0CVYP+8arJ93C9bPi4P18+7BdECPYDqgZzAd"
        "0Mvtertdn2D9vCRYP+8bTAf0C9bP+wfTAQOC6YB9g+mA/dxuoNsNCqYDBrvdkGA6YGgwHTAsmA4YHkwHLA3Wz5cF6+d3B+vny4P183uC9fNV"
        "wfr56mD9fI3brXW7e+37ZLg/pOvnbKx3uwfdbmMwHbApmA7Y7PNb7dJlO+eW6a3/ADs1bmI="
    ),
    ("x86_64", "brokered, watched"): (
        "eNpt0dlKw0AUBuB/SlOtWlQwUlE0iiitoKgtuCsoooIXigto677v+wou4K3iC3jvG3jrpeCb6DO4TP6ZahISCF/mzJwzmTMWgKB8TeC2C3i1"
        "oJ4kICQ9Mn71Ix8Tl4hx3QXi9Bx19AyN9BRN9ATN9BgJeoQWeohWeoA2uo8uuocJuotJuoMpuo1puoUU3USabmCGruOWruGOruKNruCDLuOT"
        "LuGLLuKbLiAobOdh0DmE6Szy6AyiNA2LplBDpxGjAt0U4lkakjVrYNjjUEB+2/0rk++Y7qOMj0PHo3/xShkfGVXzwl7D/KR//rA3P8D44JAS"
        "xoB/Xr8zz0RvXzaN454G8KD3f1Trg+96fZEad2byCzjuaNd1Q0KoeLV7v5bMest1zkRSzxtZ/nmNzjwT9Q0qHkZE9TmrU/ieL+7tizofam3t"
        "exH6Xl78963y/q/qZ3mF7ms44uiHI6/U3ReUFDr6L8fF7r6bRTov58m/XqGnXn7QXS/irodc6PNBnS9cL1z3FnDXM5AZV3vmLX3///Ver5U/"
        "Wtz8Aie7QV8="
    ),
    ("x86_64", "gVisor with IP"): (
        "eNp11wV4lWUUB/D/e7ljYyMG8lEbeInBBghIjh6hpAiISliELaDSSimigl3YrSgCgoAgKTZ2d7did4Pn/M8Z3HvZxgO/57585/3um+csASAu"
        "fyNgUw9gewL20wEIQom0b9gtPxEuxI187gLcTc/HUroQuUE9D+3pAqyg52IlPQebKOLSJ7T/mva+5fDPufx8z7JA4+hBK0ikGsMOGrDT4jKK"
        "wt5+Rvj3lfZbU/s78+bg/Rzu/Yz2fsbY85UW+vP5qf0sKe2nTml7lrafRFPa49p+/OVmT1TgOHugso03M7fs/hcn9x/haDQeoR6FfDrm/Boj"
        "7Pu1Knuc56aOE/ODf25inw8r/f8EP88e5nF1ilFmfzOT+/N2WfeBNK09EaEfTWvPjdCXprVnRehF09rjEVcZ8bT2WISuNLU9Jt+zeLyJvFjZ"
        "83rsPuuGEs6jWjo/Sc9XTJ6nvevcYs86J1LWuZAm919i/QwtSZr/pP4PKbv//cvpP7+fifwQyuyvzz79pY2vZTnjK0x5f7U97y9MeX/lPeNL"
        "pI6vfen40vo/sOz+K5TTv0xs3L5UQIZ+LipKvQ8ape3reG7qvm6Suq/Tn2+oIxMTqAqb5yq0gY5MrI8cvz+yk/otQN3S8cSS+y9ALVRP6T/S"
        "iZZ/a+rwxP2QSWtwTJE8nUFz/T6tpjPB98VS3pdTzvuy0t6XCSTNTwF7T43LZXuM6v/q+/S7HC2f1LGu/MxP7L3nK6Td8zE77wF6z5c+H6G5"
        "v68Ido8W8sEIzXxcTb2/Ah93E5+Hxj4vjXyeGvq8JZDt65KTti62Tvm+bnm+jvV8HupyXiI5dTVobZl5tZbvG/1j61LL16W2r0sdX5e6vi71"
        "fF3yaFXeH5G8vT5s/zegOXpCxWzfZ5VkBGoWN5yuS2Na0fdlhsyA5a2mnm+aeb4p9HxTZPMemvv6ALvnRditN4207+K5ivAfDqD/ohX9B63p"
        "32hD/+KBi/An2tI/0I7+jvb0N11L8Vd0pL+gE/0ZxfQndKY/ogv9gTdthO/RjX6H7vRbz7/fSEZTd/o98DVv8ghfoTf9khdShC/Qn36OAfQz"
        "Zo4In2IQ/QSD6ce8ECN8hCH0QxxKP8BQ+j6G0fcwnL7LRBbhHd4hEd72PP4WjqBv4kj6BkbS1zGKvuZ5/lXP869IZlVflnOhvoRj6ItMGBFe"
        "wHH0eTkv6nMYR5/FePoMJtBHcTzdgRPodpxIn9TKQHwCJ9PHcQp9DKd63Gn0EUz0uEn0YUym23A63Yoz6BacSTdjCt2EqXQjptGHMJ1uwAy6"
        "ngk8woOYRdfhLLoWZ9M1mE0fwBy6GnPpKsyj92M+Xen11goWGJGUZwvofVLZqcuwkN4uFSDrNSyiS1nQRFIVXkzvwiX0TlxK78BlHnc5vQ1X"
        "0FtxJb0FV9GbcTW9CdfQG1mIRbgB19LrcR29Tp5Ur5VIdYn0qF4qb1AvkTerF8s3US+Sb6ouxr10kYxEvVBGZvXscq9nV3g9uxJWz66C1bOr"
        "YfXsWo/b5HGbPW6Lx231uG0e97DHbYfVwY/Q+bIj1HmyQ9S5smPUObKDWK/JjlLPxlP0LK9/Z+FpOlN2pDpDdqg6XXasOk1OgDpVToo6RU4O"
        "62A5SeoZcrLU0+WkqZPl5KmT5CSqE+VkqqfJSVVPlZOrjpeTrJ4sJ9vq4M/piXLy1RPkJmAdLDeDOkFuCouzen2c3CTqWLlx1FFyY6nHyg2m"
        "Hik3mnqE3HDq4XLjsQ6Wm1AdLTejxe2iI+XmtLgQLC4WLM7q7xGI08OQQYejIh2GTDoUWfRQVKJDkE0PQQ4d7PX7IFShA1GVDkA12h/VaT/U"
        "oAdjP3oQatK+iGgf1KG9UZf2Qj1agrxgvy/k++8L9Wl3NKDdsD/tigTtgoa0MxrRYjSmndCEdkQB7YCmtD2a0XYopG1RRJujOW2DFsHyeUva"
        "Cq2C5fPWwfJ5m2B1cFuPaxesDugQLJ93DJbPOwXL58XB8nnnYHVA12B1QLdgdUB3j+vhcT2D5fOSYPm8V7A6oHewfN4nWB3QN1gdcFCwOuBg"
        "j+vncf2D1QEDPG5gsDpgULA6YHCwOmBIsDrg3mD5fFmwfH5fsHy+PFg+vz9YPl8VLJ+vDpbPH/C4NR63zn6/C+tDcj2bgQ0et9HjtgSrA7YG"
        "qwO2+fNN99Rlu+eV1lv/A6XXZoA="
    ),
    ("x86_64", "brokered, watched, pinned"): (
        "eNpt0dlKw0AUBuB/SlOtWrTQiKJolFJpBcWl4G5RBAUvFETBpe6477uCC3ir+ALe+wbe9lLwTfQZXCb/TDUJCYQvc2bOmcwZC0BQviZw1wfk"
        "LKgnDQhJRsavf+Rj4gpJrrtEil6gkZ6jhZ6hlZ6ijZ6gnR6jgx6hkx6iix6gj+5jku5hiu5imu5ghm5jlm5hjm4iSzdwR9dxT9fwRjN4p6v4"
        "oCv4pMv4okv4posICtsFGHQeYZpFCZ1DBZ2FRWeQoNNIUoF+CvEiDcmaCRj2OBSQ33Yfq+U7oftp6k87XvEXr5PxsXE1L+w1zE/754968wOM"
        "D48oYQz75w0580wMDBbSJB70vo9qXfBJr4upcW8+r4zjnm5dLySEisfd+3Tk11uu87Wn9bxR4J/X4swz0dSs4mFEVH8LeoXvuVLefqhzocHW"
        "vg+h7+PVf9967/+qPtbU6n6GI45+OPKq3H1BZdTRdzkud/fbjOm8omf/elFPvdKgu17EXQ/F0OeDOl+4SbjuLeCuZyA/jnvmLX3///VyN8of"
        "LW5/ASXQQYc="
    ),
    ("aarch64", "allowlist"): (
        "eNo11gWQVWUcBfBzFZZFWHYZtpdlCxYYAZUQkE4VKenu7lKaXRrBDuwuli5ZYQCxu7sVDLC7Fc8592Nn3vzevL3n3Xfjf76bD6ACX2mIUA4c"
        "SYD/SvNj+XlVVLRVkGDPQCVbGYk2ke9kJf5HJnBLWZFJWQFJ9nRUs6chOewvxSKqTuP9nixJw0nU8Of/IdX+q234+gfp9m9k2L+Qaf9Elv0D"
        "2fZ35NjfUNP+ilz7C/Lsz8i3P6HA/ohC+wOK7Peobb9DHfstiu03qGu/Rj37FerbEzjTHkcD+yUa2i/QyH6Os+xnONsewzn2KBrbd9HEfoKm"
        "9mM0sx/hXPshmtsP0MK+j5b2PbSyr6K1fQdt7Ntoa99CO/sm2ts30MG+jo72NXQK+c72FXSxL6OrfQnn2xdxgX0BF9rn0c0+h+72WfSwz6Cn"
        "fRq97FPobZ9EH/sE+trH0c8+hv72UQywRzDQPoJBdh8G20MYYg9iqN2DYfYAhtv9GGEfxkhbjlEhP9o+hDF2L8aG/Di7G+PtLkywOzHRPohJ"
        "9gFMtvdjit2KqXYLptnNmG7LMMNuwkx7J2aF/OyQn2Pvw1x7K+bZW3CJvRuX2rswP+QX2Duw0N6ORfY2LA75JSG/1N6MZfYmlNgbUWo3Yrm9"
        "ASvs9Vhpr8Mqey1W22uwxl6NtfYqrLNX4jJ7Bdbby7HBbuA7uZ7/kcu5pVzHpFzLb5Jr+M1yNfckV3HPciV/iVzBXxbnN9pS/nJZwiORy3hk"
        "cimPVC7hkcvFPBNyEc+MXMgzJRfwzMn5PJNyBs+snI577Dzca+fySsg5vDJyNq+UnMUrL2fySsb5MjueV1pO4x0gp2KbnYLtdjJ22Em8g+RE"
        "3lFyAu+wOL/HjsNhO5Z3uBzDO16O5gTIUZwIOZITIkdwYuRwTpAcxomSQzlhcggnTg7mBMpBnEg5kBMqB3BiZX9OsOzHiZZ9OeGyDydeXswG"
        "kL3ZCLIXG0L2ZGPIHmwQ2Z2NIi9iw8hubBzZgQ0m27ORZDs2lOzKxpJd2GCyMxtNdmLDyfPYeLIlPg35oyF/zLZlY8o2bFDZmo0qW7Fh4/zx"
        "kD9hW7ChZXM2uWzEZpfN2PSyKZtfNkGFSDZGRVsfCbYeEm1dVI7ifBXbEFVtAyTZIlSzhUi2BUix+age8jVsMVJtHaTZ2kgP+QybjcyQz7KZ"
        "yLZ5yLG1UNPmItfWRC2bg7yQz7dZKAj5QpuBIpuOOjYJxTYVm6J4HS+L4nV8cxSv41tsCrbaZGyL4nV8exSv4zuieB3fGcXr+K6Q3x3ye6N4"
        "Hd8Xxet4xIzy5SG/P+QPhPzBKH4OOBTFzwGHQ66Y2556Djj1HPI/brQQyw=="
    ),
    ("aarch64", "refusals"): (
        "eNp1k8FKw0AQhv/G1LZWbaxdqZDatBqoKILQqhch4KHguUcFBQ+ePHjyIq0XX8mrJ30J30VnZjd1d5sGko/5s/Pv7EySAAjpVsD7B/CZQF8U"
        "h99Ejls6foOJI4lfpyVhHT39vjY072O6J/8+L3leO9errF8LHT1kffysidrI5B24fk+5X+L4ZXO/xPG7fDR+lU5xfQ92fQrn2J8wzxALR3dN"
        "Ido/Vj+s/Bu7L0bPFE6Enp4oHAk9PVIYCD29qpAKPT1U6As9PVDoCl09oDrjsSbii+K+Xi30lXrKc2CyduyuX83XD5w5NOZzGDhzWBfa/pn2"
        "GWZG8/xPi/1XlvhTY0NdVAlljg+/3O+3736/CCOrD0pjXt/i+h6fjJhgU9jFhnCPT0bs0J8geeU1yzfFbn6ewPZPsYMtx19xo+nZ4uMRt1ER"
        "NuVMilaXhZH5XxvcCdkvcParL9mv6u1XAaz+pOLu5kWiB0IZNn6nzFtay7w3pGv2B5SULnI="
    ),
    ("aarch64", "fork_server"): (
        "eNoly7ENgDAQQ9F/EIJEnz4dMBaTwEBQI1GxWXJxLFlPLpyB4E2wvPBnehIzq4xscmKXgUOO3NYceKTxuVHvcjbNP31zVWthB48="
    ),
    ("aarch64", "sandbox"): (
        "eNo9zEsKg0AQhOF/RBPwHdD9LITE+3gBTxIPZNaBrHKz2F1DHKb4qHl0BHLLaPsN30haIzfusuchO2bZssqGOrg1u6x4yZKPpCxMnzdYlnMu"
        "V9fP+9T9mfqUeva/j+pB/y6WQCHh90yyHe3CCdE="
    ),
    ("aarch64", "pinned"): (
        "eNo9zEEOgjAUhOG/BjCpiGjEdRcmyH24ANdwAwfCNYkrbqZ900CTyZdp+14AspgGHgusgXQabrTyykvWdPLCICve8kzpzJJZnvhIz1fi86jt"
        "vcf0+36Opt3Xqds39Wfqh+09qDvNFTGOXMJvTDL9AWHqCnM="
    ),
    ("aarch64", "watched"): ("eNpTYGBgYAFiUQYG1u0MDAcUGCBAlIGJ4RCYZmQQZ2RgYAOL/q8H0WoMrFA+QwMAoO0FGA=="),
    ("aarch64", "on_disk"): ("eNpTYGBgYAFiUSC1nYHhgAIDBIgyMDLoA2k2MO9/PYiOZ2CF8hkaAHhlBI4="),
    ("aarch64", "first_process"): (
        "eNpTYGBgYAFiUQYG3u0MDAcUGCBAFCjaCKaZGZrANBNDM5hmZOiCqGf9AKRB6kWAOASuD6gQKi4AVc8IpNnAsv/rQTQjAyuUz9AAAD+fCFI="
    ),
    ("aarch64", "shared with the host"): (
        "eNptlEsvQ0Ecxc9tb28p9QgNjVdV6y0kJEgQexaI18ZjI7GQ2BBLlipd2Nj7FnbUaysSX8BHsLQQ/OfMlDu3t8nN786ZOXfO/GemGQCuPCng"
        "6gYoZaB/KQwhRg7CIwcQJ/tRRfahmuxFgsyjhsyhluxBksyijuxGPZlBA9mFUTKOW9LDHRlDiXRxT0bxQEbwSDp40nmdZ6HK1iseaXtT8q7y"
        "5+RZ/VsHTmD0jNGj1I+PNKvwosd5b+H+w6BfvUruA03Ek47uG7Z9+2Vfv+XDnqLKvWNyF824Ztu/W/breu1IBRS3txzdX5s2/e22zy37Wtne"
        "RMRV3GBPCuvch7Ivb5ziW/H78lheSnA8Wl7D51m051lAnaPYICeF/TEvvJ4Rfz1Tcno6re/Ac8J9Uds3izlyBmnbPw1zLqDrO9kRnn/Cn596"
        "SenjpKW/K30MuA7oH0ofAS4D+pe+NygG9G99b3Dhz5tDpKDvi1Mw4370vcG5aX/qe4Mzf55OnhDr+xzXBtnykHmltR7QOY9UYs2fuwlY8q+v"
        "EZjX+6pKUDlfkge8cv0JbmBlDvkXyYblcCn+r4/HxOzjz6miI/upmDaU39kvBpFPKg=="
    ),
    ("aarch64", "Linux without IP"): (
        "eNp11wd4VEUQB/D/C3eQUENZCJDAkZAIohRJKNIiKEVpQuhdEZUuvXcpYlcUe1dAOiiKgNhAsfcGqFjA3nvBmf9O4r0z5Psuv9zem337dm9n"
        "JzEAEXk5YPUOYG8M/sfhIpxEL0Q9Ogr16QUYQUeibKCej/X0PGygI7CTIrJfrtP+qvj+V8Lep/L9shUBLYM6/vOUXPs8XV4FRePAosK4tML2"
        "ZG0voKH2iLafO8eLlDyLqxvub0Zhf7FQf2cX9RcL9ddpkvVXKqP48Y2PH5/DGcgqUPORTtuNrlTgxxMN/puPuPhR4XnByCBu3PK+efx4HYbn"
        "WVzaQRTb3+D4/qw936EhTWiPOTSgCe2pjquO1IT2ZIdsmtAeccikCe1JDrVpuD1JxpneyYv0FsWvU4f/rZPMqc6jqm2nhK8vWXh9vdC6Viha"
        "13qhdS1L4/vP9/3k5ltbQv9Niu+/xAn6l4mN+EEFiOr7+vvC+yEzYd0jqeF1rxte98Tr6+iTiTGUp7VRjtbSJxMzZGcxLlo6rt9sVC98nqT4"
        "/rNRFRVD/TudaPldRR9PrIxStBKfycnVUZpq+aOCzgTvlxS6X5kT3C854X6lgLj5yWbv4bhUtidR/VTvp2MZIu/UEab8LIj9l9dSwnkN0YR1"
        "KBGe1ySUpgFvHIUfwIn7D6D9x7f7+0RsfkrYfCXZ/AU2nwhSrF/g+HyH43bff2zd/rZ1/MvW9U9b5z9s3X+38f7GeXT4VVZI/cWe62e9h7x+"
        "kpVVf0Q1+oPlqe/5TXD4DjXot6hJv2F+c/gaGfQr7mCHL+17+IXl68/5hXQ4hix61L63nzFDOHyKHPoJM4zDx9xPDkdwKv2IGcnhQzSiH6Ax"
        "PcyN5nAIp9E30ZS+j1z6HvLou2hG32GCdHgbLehbaGlxreiLaE1fRxv6GtrSV9GOvmL7/mXJ3OpLaG9xHegLOJM+j7PoAXSkz6ETfRad6X50"
        "ofv0JBGfQVf6NLrRp9CdPoke9An0pHvRiz6O3nQPc4jDbvShu9CXPoZ+dCf6060YQB/BQLoDg+gmHgAOD8m+ULdjKN2GYRY3nG6RE1vdLCe4"
        "jxtJN8oJr27gweSwXioA9V6pCNR7cDG9G6PpGoyhD2AsvR/j6H08GDVuAr0VEy3uEnoXJtE7MZmuxhR6I6bS2zDN4qbTW3hwO9yMmfQmzLK4"
        "2RY3h96AuXQV5tHrMZ9ehwX0Wiyk17CwcLgai+lVWEKvxKX0Ciyll2MZXYnl9DKsoCvkL3U5CxupZ+RKdalEqvOkJ3WJ9Kwuljupi+TO6kIZ"
        "ibpARqbOl5H6uFV0rjyJOkeeTJ0tT6rOkidXZ8pMqDNkZtTpMlPqNJk5dSpup1NwB50sM62OkZlXR8tKqBNlRdUJslLqeFk5dZyspDpWVtbH"
        "rbG4tfD13jqrE9dbnbjB6sSNVidusjpxM3yduMXitsLXidt8PSPfeHWY7AB1qOwIdYjsEHWw7Bh1kOwgdaDsKHWA7DC1P/bRfthP+8qOVPvI"
        "DvV14gHaW3aw2kt2NOtE2eFqT9nxag/JAGp3yQhqN8kQalfJGOo5kkF8nfgG7SIZRu0sGYd1omQgtaNkJLWtZCi1jWQstbVkMLU9DlqdeAi+"
        "TjxM20kGVJtLRlSbSYb0cUdoK8mg6umSUdWWkmHVFpJxfdxRiztG8yRDq7mSwdWmkunVBpL51SZyEqiN5WRQGyHCur0hojQHJamc1LQuUujJ"
        "KEPro1zg65Dyga9DKgS+DkkNfB1S0eIq0yxUoZlwFlfV4qrRNKRZXHVaFTVoOmrSmkinNZBBq6OWxdWm1RCzuDqBr18yA1+/ZAW+fskO/P8b"
        "OYGvX9bQFKylyVgX+DrkQVoSG2kUmwJ/nm8O/Hm+xeK2Wtx2//9O8HAQX+9FscPiHrW4XYGvA3YHvg7YY9fnFNUVx+cX1hH/AptWSSs="
    ),
    ("aarch64", "brokered"): (
        "eNptkclKA0EQhv8OmWgU0UBGjAlmcAVBUTCJB4UcFEHx4hr3XQ/eFby4gQfxPfQNcs3J3TfwIcQX0Jm/OtodZqD5uqrrr56/ywMQ9ZcLHJeB"
        "igf5XByhnTxEmjxAD7mPEXIPOXIXeXIHBXIbJXILl+QmrsgNXJPruCXX8Eiu4plcwQtZwiu5jDdyCe/kIj7IBXyS8/gi5/At/68eFBDz971w"
        "gthJ+fvAT8ZfC3++MAudb2M8PVMveadL57vt+qlqvcd4YlLyWQzJeWw0XFc0dcwXPT8/Ni7nEZyQCqdSHz3TtUmJC1V9C+N8TnQZ3Ol7n8L9"
        "DZv+gnyE+YFBIepcFarrr9Xpd+kLGLyrkneNlVWo385av3JfR1bfG78x/Bm6tO0TqYThy49b7Xm5Sa1ruA/vl6jp1xy1+zXZ/dAI7Q/iL+4o"
        "aw4Ru58DGPM2zz09z/9+lXPhjyYufgFztDS9"
    ),
    ("aarch64", "Linux with IP"): (
        "eNp11wd4FUUQB/D/hRdIqKEsBEjgkZAIohRJKFISQSlKE0Lviqh06T00KWJXFHtXQDooioDYQLH3BqhYwN57wZn/TuK7Z8j3hR9v383e7e7t"
        "7CQKICK/Dli9A9gbhf9xuAgn0QvRgI5GQ3oBRtJRKB+o52M9PQ8b6EjspIjsl+u0v2q+/5Wwzyn8vGxFQMuhnv8+Oce+T5PfguLnwKKiuNSi"
        "9iRtL6Ch9oi2nzvXi+Rci6sf7m9mUX/RUH9nF/cXDfXXebL1Vya95OebEPt8Dmcgs0DNRxrNG1OlwD9PYvDffMTEjw7PC0YFMc8tn1vGPq/D"
        "iFyLSz2IEvsbEtuftec7NKZx7VGHRjSuPcVx1ZES157kkEXj2iMOGTSuPcGhLg23J8hzpnX2Iq1VyevU8X/rJHOq86hq2ynh60sXXd8gtK6V"
        "ite1QWhdy9PY/vN9Pzn51hbXf7OS+y91gv5lYiP+oQIk6ueG+8L7ISNu3SMp4XWvH173+Ovr6cjEKCrSuqhA6+jIxHTZWYxLLBvTbxZqFo0n"
        "Ibb/LFRH5VD/Tida/q2mwxOrogytwjE5uTqRplj+qKQzwfslhO5X7gT3S4q7XxkgZn6y2Hs4LoXtCVS/1fvpswyVT+pIU34WRIvzWgDNa7Ht"
        "vt+IPX8pG0+CjS+w8SJItv6B44UOx1GW7f/YvP5t8/yXzfuftg5/2Lr8buP6jeN0+FVmUP3F1v9nvYf8/iQzr/6IGvQHyyPfc6UcvkMt+i1q"
        "02+Yfxy+Rjr9ijvM4Ut7T76wfPo5XxiHY8ikR+29+ow72OFTZNNPmAEcPub77nAEp9KPmDEcPkQT+gGa0sPcCA6HcBp9E83p+8ih7yGXvosW"
        "9B0mMIe30Yq+hdYW14a+iLb0dbSjr6E9fRV59BXbly9LZlVfQgeL60hfwJn0eZxFD6ATfQ6d6bPoQvejK92nmV58Bt3o0+hOn0IP+iR60ifQ"
        "i+5Fb/o4+tA93OMOu9GX7kI/+hj6050YQLdiIH0Eg+gODKabmKAdHpL3Vt2OYXQbhlvcCLpFTlR1s5ywPm4U3SgnsLqBB4fDejmh1XvlxFbv"
        "wcX0boyhazCWPoBx9H6Mp/fx4NK4ifRWTLK4S+hdmEzvxBS6GlPpjZhGb8N0i5tBb+HB6nAzZtGbMNvi5ljcXHoD5tFVmE+vRyG9DgvotVhI"
        "r+HB73A1FtOrsIReiUvpFVhKL8cyuhLL6WVYQVfI/9TlLDyk3pAr1aUSqc6XntQl0rO6WO6kLpI7qwvlSdQF8mRqoTypj1tF58lI1LkyMnWO"
        "jFSdLSNXZ8lMqDNlZtQZMlPqdJk5dRpup1NxB50iM62OlZlXx8hKqJNkRdWJslLqBFk5dbyspDpOVtbHrbG4tfD12Dqr49ZbHbfB6riNVsdt"
        "sjpuM3wdt8XitsLXcdt8vSFvvDpcdoA6THaEOlR2iDpEdow6WHaQOkh2lDpQdpg6APtof+yn/WRHqn1lh/o67gDtIztY7S07mnWc7HC1l+x4"
        "tadkALWHZAS1u2QItZtkDPUcySC+jnuDdpUMo3aRjMM6TjKQ2kkyktpeMpTaTjKW2lYymNoBB62OOwRfxx2meZIB1ZaSEdUWkiF93BHaRjKo"
        "erpkVLW1ZFi1lWRcH3fU4o7RXMnQao5kcLW5ZHq1kWR+tZmcBGpTORnUJoiwrm6MRJqN0lROUlofyfRklKMNUSHwdULFwNcJlQJfJ6QEvk6o"
        "bHFVaSaq0Qw4i6tucTVoKlItriatjlo0DbVpbaTRWkinNVHH4urSGohaXL3A1xcZga8vMgNfX2QF/u+B7MDXF2toMtbSJKwLfJ3wIC2NjTQR"
        "mwJ/nm8O/Hm+xeK2Wtx2//dI8HAQW48lYofFPWpxuwJfB+wOfB2wx67PLq4rjhcW1RH/AtPQRMQ="
    ),
    ("aarch64", "brokered, pinned"): (
        "eNptkctKA0EQRW+HTDSKaCAjxoQ4+ARBUTCJoqCgCIobNWp84tuFewU3vsCF+B/6B9lm5ds/8CPEH9CZWx3tGaahOV23q6q5XQ6AqLtt4LgM"
        "VBzIsnGEVvIQafIAXeQ+hsg95Mhd5MkdFMhtlMgRnJFbuCQ3cUVu4Jpcxy25hkdyFc9kCS/kCl7JZbyRS3gni/ggF/FJLuCLnMe3+FAPCoi5"
        "525YXmyl3LPnK+Pu4p8/zEHrLYxnZmtFtzq03unPn67mO4wnp0TPYkDuY8PhdeNmHfUJx9VHx+Re4UTyoqc6JylxoVrXxDifk/wM7vR7T+G+"
        "Bk1fnh6h3tcvRI2tQut6g3X6P3o8ev+p5D9jZRXqsz3oU97Ltul34zeGP6Mu7feJVMLw5cbN/jnZSV1Xdx/eLxHo1xj192vw90M9tD+Iv7il"
        "fHOI+PtZgDFn897R8/zvVzkX/mji4he+pDTc"
    ),
    ("aarch64", "gVisor without IP"): (
        "eNp11wd0VEUUBuB/wi4k1KUMBEhgSUgEUYokFGkRlKI0IfTeERWkd4KAgFgQFHujF+miKAJiA8XeG6BiATv2Ltz7zyTuWwPnhO/s7Lvz5k25"
        "724UQEj+LLBqN3AgCvfPYgLOoeNRi16D2nQchtCxKGnUq7GZXoUt9ErsoUm4ltclYh4thvm0KJa4+4UOiXq/Cu7zMvjPEX6+aalx7eFTMdfl"
        "FowP1wev77/IXV8CNdz3SVn++5Rg3Lz8uOT89kRtz6WB9pC2Xz7LiaRsH1cz2N+0/P6igf4uLegvGuiv3QTfX7HUwsc3NnZ8FhchPVfNQQpt"
        "NaZcrhtP2BQ6LyOD84LhJmbc8rlx7HgtBmf7uOQjhc9z/9j+fHuORV0a1x61qEPj2iOWuwiRuPZEiwwa1x6ySKNx7QkW1WmwPUHGmdLOiZQm"
        "ha9Tm/+tk8ypzqOqbecFry+af32twLqWKVjXWoF1LUlj+89x/WTl+La4/hsU3n+Rs/QvExtygzII6+faB4PnJy1u3UOR4LrXDK57/PU19MnE"
        "KErT6ihFq+mTialystx5LB7TbwYq5z9PQmz/GaiIsoH+NSOoFfTxxPKSEdRyfCYrV4dpxOejMjoTvF9C4H4lznK/xLj7FQNi5ieDvQfjImxP"
        "oPqt3k/HMkA+qUO88m9u9L88mRTMkwjHrUOR4LwmoDg1vHEYbgBn799A+49td/cJ+fkp4ucrwc+f8fMJk+T7BU7nWZz29/3Xr9s/fh3/9uv6"
        "l1/nP/26/+HH+zvn0eI3WSH1V/9cv+g95O9nWVn1J1SiP/o89QN3gsUpVKHfoyr9jvnN4luk0m94gi2+9vvwK5+vv+SGtDiJdHrC79svmCEs"
        "Pkcm/YwZxuJTnieL4ziffsKMZPEx6tGPUJ8e40GzOIoL6NtoSD9EFv0A2fR9NKLvMUFavIsm9B009XHN6MtoTt9EC/oGWtLX0Yq+5s/9q5K5"
        "1VfQ2se1oS/hYvoiLqGH0Za+gHb0ebSnh9CBHtQ3ifgcOtJn0Yk+g870aXShT6ErPYBu9El0p/uZQyz2oQfdi570CfSie9Cb7kQf+hj60t3o"
        "R7fxBWDxiJwLdRcG0ocxyMcNpjswlG7HMB83nG7FCLqFLyaLzRhF12A0XY0r6CqMoRukglDXS0WhrpMKQ13LF6PGjaP3SkXi4sbTlVKxqA9i"
        "Ir0Tk+gdmEzvwxQfN5Xewxe3xd2YTu/CDB8308fNordjNl2BOfQ25NFbMZcu93XOMl/n3OLrnKVYQG/Gda6ewUJ6IxbRG7CYLmEhY+V/Vxct"
        "lm/URXKlulAi1TnSk7pAelbny53UeSycrIxiOZ0rI1PzZKQubgWdLU+izpInU2fKk6oz5MnV6TIT6jSZGXWqzJQ6RWZOnYz76SQ8QCfKTLt6"
        "byUdIyvh6sTVvk5c4+vEtXB14jq4OnG9j9vg4zbSodhER8sOUUfJjlFHyg5SR8iOUofLDlOHyY5zcTvpENmRrGdkx6uD5ASoA+VEqAPkhLBO"
        "lBOj9pMTpPaVE6X2kROm9sZB2guHaE85kWoPOaGuTjxMu8sJVrvJiWadKCdc7SonXu0iGUDtLBlB7SQZQu0oGUO9TDKIqxPfoh0kw6jtJeOw"
        "TpQMpLaVjKS2lAyltpCMpTaXDKa2xhFfJx6FqxOP0VaSAdXGkhHVRpIhXdxx2kwyqHqhZFS1qWRYtYlkXBd3wsedpNmSodUsyeBqQ5yidSTz"
        "qw3kTaDWlzeDWg8h/g6oizDNRFEqb2paE0n0XJSgtVHKuDqktHF1SBnj6pCIcXVIWR9XnqajAk2D9XEVfVwlmoxkH1eZVkQVmoKqtCpSaBWk"
        "0sqo5uOq00qI+rgaxtUvacbVL+nG1S8Zxv3eyDSuftngf/dsNO53zybj6pCHjPvds5WGsc249/l2497nO3zcTh+3y7j3+aMmtt4LY7ePe9zH"
        "7TWuDthnXB2w31+fWVBXnM7LryPOANsaT3I="
    ),
    ("aarch64", "brokered, watched"): (
        "eNptkUlKA0EYhV+F7mgU0UBajQmmcQRBUTCJC4UsFEFxZdQ4z8PCtYIbJ3Ah3kNvkG1Wzt7AQ4gX0OpXFa0K3dB8/b/631/9qnwAjnw94LgM"
        "VHyox8MROshDpMgD9JL7GCX3kCV3kSN3kCe3USK3cElu4orcwDW5jltyDY/kKp7JFbyQy3glS3gjl/BOLuKDXMAnWcQXOY9vUqBNMId4kIxK"
        "rQ9uULtJ+R3kSsu3+JcPc9B6O+uZ2Xqlu91a77H7p6v9PuvJKaVnMKzWo2PhvoLpo17wpT4+odYjONH/f6r6nTPdm1B1vupvYZ3LKl8ad3rf"
        "p/B8I2a+QI9QHxxSRJ0nQn0DtT59Lv0Bg3MV6lyjZRGat6s2r9qvM6P3jd0Y+Qxfys6JZNzIJetW+768hPY13IfPi9fMa3bseU32PDRC54PK"
        "F3OFdQ8Re54LGPdtrvv6Pv/nVc4VfzRx8Qv0CTUC"
    ),
    ("aarch64", "gVisor with IP"): (
        "eNp11wd0VEUUBuB/wi4k1KUMBEhgSUgEUYokFCmJoBSlCaH3jqggvRMEBMSCoNgbvUgXRREQGyj23gAVC9ixd/HefyY5+9bAOeE7O/vuvJl5"
        "M/fdjQIIyZ8FVu8BDkbh/llMxDl0AurQa1CXjsdQOg6ljXo1ttCrsJVeib00CdfyukTMpyWwgBbHUne/0GFR71fJfV4O/znCzzctM649fDrm"
        "urzC8eH64PUDFrvrS6GW+z4py3+fEoybXxCXXNCeqO15NNAe0vbLZzuRlO3jagf7m17QXzTQ36WF/UUD/bWf6PsrkVr0+MbFjs/iIqTnqblI"
        "oTljK+S58YRNkesyKrguGGFixi2fm8aO12JIto9LPlr0Og+I7c+351rUp3HtUYt6NK49YrmLEIlrT7TIoHHtIYs0GteeYFGTBtsTZJwp7Z1I"
        "aVb0c2r7v+cka6rrqGrbecHrixdcXyfwXMsVPtc6gedamsb2n+v6ycr1bXH9Nyq6/2Jn6V8WNuQGZRDWz3UPBc9PWtxzD0WCz7128LnHX19L"
        "ZyZGUZbWRBlaQ2cmpsrJcuexZEy/GahaMJ+E2P4zUBnlA/1rRlAr6fTEipIR1Aqck5WrwzTi81E5XQneLyFwv1JnuV9i3P1KADHrk8Heg3ER"
        "tidQ/Vbvp2MZKJ/UoV75Ny9amCcNNE/Gtrt+Q378xfx8Evz8jJ8vTJLvHziTb3EGJdn+r1/Xf/w6/+3X/S//HP70z+UPP6/fOU+L32QF1V/9"
        "8/9F7yF/P8vKqz+hCv3R55Ef+KQsTqMa/R7V6XfMPxbfIpV+wxNm8bXfJ1/5fPolN4zFKaTTk35ffcETbPE5MulnzAAWn3K/W5zA+fQTZgyL"
        "j9GAfoSG9DgPgsUxXEDfRmP6IbLoB8im76MJfY8JzOJdNKPvoLmPa0FfRkv6JlrRN9Cavo4c+po/l69KZlVfQRsf15a+hIvpi7iEHkE7+gLa"
        "0+fRgR5GR3pIM734HDrRZ9GZPoMu9Gl0pU+hGz2I7vRJ9KAHeMYt9qMn3Yde9An0pnvRh+5CX/oY+tE96E+3M0FbPCL7Vt2NQfRhDPZxQ+hO"
        "DKM7MNzHjaDbMJJu5YvDYgtG07UYQ9fgCroaY+lGecOrG+SNr66XCkBdxxeXxo2n90rF4OIm0FVSUagPYhK9E5PpHZhC78NUHzeN3sMXq8Xd"
        "mEHvwkwfN8vHzaa3Yw5dibn0NuTTWzGPrvB1yHJfh9zi65BlWEhvxnWu3sAieiMW0xuwhC5loWHlf1e3LJFv1MVypbpIItW50pO6UHpWF8id"
        "1PksbKyMYgWdJyNT82WkLm4lnSMzUWfLzNRZMlN1psxcnSEroU6XlVGnyUqpU2Xl1Cm4n07GA3SSrLSrx1bRsfIkXB23xtdxa30dtw6ujlsP"
        "V8dt8HEbfdwmOgyb6RjZIepo2THqKNlB6kjZUeoI2WHqcNlxLm4XHSo7kvWG7Hh1sJwAdZCcCHWgnBDWcXJi1P5ygtR+cqLUvnLC1D44RHvj"
        "MO0lJ1LtKSfU1XFHaA85wWp3OdGs4+SEq93kxKtdJQOoXSQjqJ0lQ6idJGOol0kGcXXcW7SjZBi1g2Qc1nGSgdR2kpHU1pKh1FaSsdSWksHU"
        "Njjq67hjcHXccZojGVBtKhlRbSIZ0sWdoC0kg6oXSkZVm0uGVZtJxnVxJ33cKZotGVrNkgyuNsZpWk8yv9pI3gRqQ3kzqA0QYp1eH2GaieJU"
        "3qS0NpLouShF66KMcXVCWePqhHLG1QkR4+qE8j6uIk1HJZoG6+Mq+7gqNBnJPq4qrYxqNAXVaXWk0GpIpVVRw8fVpFUQ9XG1jKsv0oyrL9KN"
        "qy8yjPs9kGlcfbHR/y7ZZNzvks3G1QkPGfe7ZBsNY7tx7/Mdxr3Pd/q4XT5ut3Hv80dNbD0Wxh4f97iP22dcHbDfuDrggL8+s7CuOJNfUEf8"
        "B7jWSws="
    ),
    ("aarch64", "brokered, watched, pinned"): (
        "eNptkdsuQ0EUhv9pukuJ0KQb1aZ2HBMJIdFWkJAQCXFFUeoQZxeuSdw4JS7Ee/AGve2VszfwEOIFmP3PlJlm72TyzfpnrTX7n+UBCMvlAscl"
        "oOxBfS6O0EYeIkkeoJvcxzC5hwy5iyy5gxy5jQI5ijNyC5fkJq7IDVyT67gli3gk1/BMruKFLOCVXMEbuYx3cgkfZB6f5CK+yAV8kwItgn7E"
        "g2REaj1w/NhJyL3vLyVX/s8n5qH1Vsazc7VKdzq13mXnz1TyPcZT00pPY1CdR0aC6ybMOuqTntTHxqH/+0TlhU91TlzFuUpdE+NsRuWncKfv"
        "ewr2NWT68vUQ9f4BRdS4IrCur7pOv0evT/89hXrPSEkE+uyo9qnuS7fre6M3hj+jLmn7RCJm+JJxsz0nN67r6u6D+8Wq+jWG7X4Ndj/UQ/uD"
        "8hd1hDWHkN3PAYw5m+eenud/v/K54o8mLn4BRhY1Ig=="
    ),
}
# Of the calls that go to the broker.
NUMBERS = {
    "x86_64": {
        "accept": 43,
        "accept4": 288,
        "access": 21,
        "bind": 49,
        "chmod": 90,
        "chown": 92,
        "clone": 56,
        "connect": 42,
        "faccessat": 269,
        "faccessat2": 439,
        "fchmod": 91,
        "fchmodat": 268,
        "fchown": 93,
        "fchownat": 260,
        "fcntl": 72,
        "fork": 57,
        "futimesat": 261,
        "getpeername": 52,
        "getsockname": 51,
        "inotify_add_watch": 254,
        "inotify_init": 253,
        "inotify_init1": 294,
        "kill": 62,
        "lchown": 94,
        "link": 86,
        "linkat": 265,
        "listen": 50,
        "open": 2,
        "openat": 257,
        "prlimit64": 302,
        "rt_sigaction": 13,
        "rt_sigqueueinfo": 129,
        "rt_tgsigqueueinfo": 297,
        "sched_setaffinity": 203,
        "sched_setparam": 142,
        "sched_setscheduler": 144,
        "setpriority": 141,
        "socket": 41,
        "socketpair": 53,
        "tgkill": 234,
        "tkill": 200,
        "unlink": 87,
        "unlinkat": 263,
        "utime": 132,
        "utimensat": 280,
        "utimes": 235,
        "vfork": 58,
    },
    "aarch64": {
        "accept": 202,
        "accept4": 242,
        "bind": 200,
        "clone": 220,
        "connect": 203,
        "faccessat": 48,
        "faccessat2": 439,
        "fchmod": 52,
        "fchmodat": 53,
        "fchown": 55,
        "fchownat": 54,
        "fcntl": 25,
        "getpeername": 205,
        "getsockname": 204,
        "inotify_add_watch": 27,
        "inotify_init1": 26,
        "kill": 129,
        "linkat": 37,
        "listen": 201,
        "openat": 56,
        "prlimit64": 261,
        "rt_sigaction": 134,
        "rt_sigqueueinfo": 138,
        "rt_tgsigqueueinfo": 240,
        "sched_setaffinity": 122,
        "sched_setparam": 118,
        "sched_setscheduler": 119,
        "setpriority": 140,
        "socket": 198,
        "socketpair": 199,
        "tgkill": 131,
        "tkill": 130,
        "unlinkat": 35,
        "utimensat": 88,
    },
}
